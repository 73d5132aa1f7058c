#include "tool/inputs.h"

#include <algorithm>
#include <set>

#include "tool/earlier_outputs.h"
#include "tool/error.h"
#include "tool/exposures.h"
#include "tool/file_kinds.h"
#include "tool/frames.h"
#include "tool/machine.h"
#include "tool/names.h"
#include "tool/paths.h"
#include "tool/scene_folder.h"
#include "tool/video/video.h"
#include "tool/white_levels.h"

namespace onepass::tool {
namespace {

namespace fs = std::filesystem;

class Search {
 public:
  Search(const fs::path& output, Report& report)
      : output_(identity_of(resolved_folder(output))), report_(&report) {}

  void visit(const fs::path& folder, const fs::path& relative) {
    const auto identity = identity_of(folder);
    // A link may lead back to a folder above it.
    if ((identity == output_ && !relative.empty()) || !ancestors_.insert(identity).second) {
      return;
    }
    std::error_code error;
    for (const auto& entry : fs::directory_iterator(folder, error)) {
      const std::string name = entry.path().filename();
      if (std::error_code broken_link; entry.is_directory(broken_link)) {
        if (!name.starts_with('.')) {
          visit(entry.path(), relative / name);
        }
      } else if (is_picture_name(name) && !name.starts_with("._")) {
        add(entry.path(), relative / name);
      }
    }
    if (error) {
      report_->skip(as_text(relative / ""), "the folder cannot be read: " + error.message());
    }
    ancestors_.erase(identity);
  }

  void add(const fs::path& path, const fs::path& relative) {
    inputs.push_back({path, relative, as_text(relative), {}});
  }

  std::vector<Input> inputs;

 private:
  std::optional<FileIdentity> output_;
  Report* report_;
  std::set<std::optional<FileIdentity>> ancestors_;
};

void read_header(Input& input, double fps) {
  if (is_video_name(input.path)) {
    input.video = open_video(input.path, fps);
  } else {
    input.description = describe(input.path);
  }
}

}  // namespace

Photo read_photo(const Input& input) {
  return input.video ? input.video->read(input.frame)
                     : read_photo(input.path, input.description.white);
}

std::vector<Input> find_photos(const Options& options, Report& report, bool are_renders) {
  fit_to_machine();
  const fs::path photos = options.photos;
  Search search(options.output, report);
  if (fs::is_directory(photos)) {
    search.visit(photos, {});
  } else if (fs::exists(photos)) {
    search.add(photos, photos.filename());
  } else {
    stop(photos.string(), " does not exist");
  }
  std::vector<Input> inputs = std::move(search.inputs);
  if (inputs.empty()) {
    stop(photos.string(), " has no ", format_names(), " files, and no videos");
  }
  std::ranges::sort(inputs, {}, &Input::name);
  pass_over_scene_data(inputs, photos, report);
  for_each_photo(inputs, "Reading headers", report,
                 [&](int32_t index) { read_header(inputs[index], options.fps); });
  pass_over_earlier_outputs(inputs, report);
  if (!are_renders) {
    find_white_levels(inputs, report);
  }
  take_frames(inputs, report);
  if (std::ranges::all_of(inputs, &Input::is_skipped)) {
    stop("every photo was skipped");
  }
  find_comparable_stops(inputs);
  return inputs;
}

}  // namespace onepass::tool
