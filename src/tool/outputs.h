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

enum class OutputKind : uint8_t { kPhoto, kCalibration, kCube, kPage };

// What marks a page as the tool's own.
inline constexpr std::string_view kPageStart =
    "<!doctype html>\n<meta name=\"generator\" content=\"onepass-isp\">";

struct Destination {
  std::filesystem::path file;
  OutputKind kind;
  // The file that it is made from. Without one it tells of all the inputs, and is as private as the
  // most private of them.
  std::filesystem::path source;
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
  std::set<std::filesystem::path> sources_;
  std::set<FileIdentity> inputs_, written_;
  std::set<std::filesystem::path> claimed_;
  bool has_earlier_outputs_ = false;
  std::mutex naming_;
};

}  // namespace onepass::tool
