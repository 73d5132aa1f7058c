// Finding a folder's photos, and working through them a few at a time.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tool/files/photo.h"
#include "tool/options.h"
#include "tool/report.h"

namespace onepass::tool {

class Video;

// A still file, or a frame of a video.
struct Input {
  std::filesystem::path path;      // of the file that holds it
  std::filesystem::path relative;  // to the folder that was given; a frame's names no file
  std::string name;                // the same, as a calibration has it
  Description description;
  bool is_skipped = false;
  std::shared_ptr<Video> video = nullptr;
  int64_t frame = 0;  // its number in the video
};

Photo read_photo(const Input& input);

// Takes an input's index and its photo, on any thread.
using Visitor = std::function<void(int32_t, const Photo&)>;

// The photos and frames of one file, or of a folder and its subfolders, in order of name.
// docs/photo-inputs.md lists what it passes over.
// Renders hold linear light, whose low values do not mean that bits are unused.
std::vector<Input> find_photos(const Options& options, Report& report, bool are_renders = false);

// Runs `task` with the index of each input that has not been skipped, on as many threads as there
// is memory for. One that throws is reported, and skipped from then on; a Conflict is passed on
// instead. `bytes_per_pixel` is what the task needs beyond reading the photo.
void for_each_photo(std::vector<Input>& inputs, const std::string& stage, Report& report,
                    const std::function<void(int32_t)>& task, int64_t bytes_per_pixel = 0);

}  // namespace onepass::tool
