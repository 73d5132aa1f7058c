// What a run may write: never an input, and over nothing but the tool's own earlier outputs.
#pragma once

#include <filesystem>
#include <mutex>
#include <set>
#include <string_view>
#include <vector>

#include "tool/inputs.h"
#include "tool/options.h"
#include "tool/paths.h"

namespace onepass::tool {

enum class OutputKind : uint8_t { kPhoto, kCalibration, kCube };

struct Destination {
  std::filesystem::path file;
  OutputKind kind;
  std::filesystem::path source;  // the photo that it is made from, if there is one
};

// Both methods throw Conflict for a file that must not be written.
class Outputs {
 public:
  Outputs(const Options& options, const std::vector<Input>& inputs);

  // For every output, before any work is done.
  void claim(const Destination& output);

  // Checks again, since another run may have come first. Any thread may call it.
  void write(const Destination& output, std::string_view content);

 private:
  enum class Occupant : uint8_t { kEarlierOutput, kCopyOfSource };

  void protect(const std::filesystem::path& file);
  // What is at `place`, provided that it may be replaced.
  [[nodiscard]] Occupant replaceable(const Destination& output,
                                     const std::filesystem::path& place) const;
  [[nodiscard]] bool is_among_photos(const std::filesystem::path& file) const;

  bool force_;
  std::filesystem::path photos_;
  std::set<FileIdentity> inputs_, written_;
  std::set<std::filesystem::path> claimed_;
  bool has_earlier_outputs_ = false;
  std::mutex naming_;
};

}  // namespace onepass::tool
