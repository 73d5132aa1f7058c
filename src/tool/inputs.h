// Finding a folder's photos, and working through them a few at a time.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "tool/files/photo.h"
#include "tool/options.h"
#include "tool/report.h"

namespace onepass::tool {

struct Input {
  std::filesystem::path path;
  std::filesystem::path relative;  // to the folder that was given
  std::string name;                // the same, as a calibration has it
  Description description;
  bool is_skipped = false;
};

Photo read_photo(const Input& input);

// Takes an input's index and its photo, on any thread.
using Visitor = std::function<void(int32_t, const Photo&)>;

// A single photo, or those of a folder and its subfolders, in order of name. It passes over
// the output, earlier outputs of the same photos, hidden folders and macOS's "._" companions.
std::vector<Input> find_photos(const Options& options, Report& report);

// Runs `task` with the index of each input that has not been skipped, on several threads. One that
// throws is reported, and skipped from then on; a Conflict is passed on instead.
void for_each_photo(std::vector<Input>& inputs, const std::string& stage, Report& report,
                    const std::function<void(int32_t)>& task);

}  // namespace onepass::tool
