// Writing files so that nothing is lost and nothing is left half-written.
#pragma once

#include <filesystem>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "tool/inputs.h"
#include "tool/options.h"

namespace onepass::tool {

// Checks a run's outputs before any work is done.
class OutputGuard {
 public:
  OutputGuard(const Options& options, const std::vector<Input>& inputs);

  // Throws if `file` is an input, exists without --force, or is another output's name.
  void claim(const std::filesystem::path& file);

 private:
  void protect(const std::filesystem::path& file);

  bool force_;
  std::filesystem::path photos_;
  std::set<std::pair<uint64_t, uint64_t>> inputs_;  // by device and inode, which see through links
  std::set<std::filesystem::path> claimed_;
};

// Makes its folder, and gives the file its name only once it is whole.
void write_file(const std::filesystem::path& file, std::string_view content);

// Makes Ctrl-C and the like wait for the writes in progress. Call it before any thread starts.
void finish_writes_on_signals();

}  // namespace onepass::tool
