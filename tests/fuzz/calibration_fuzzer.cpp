// onepass's own calibration files, as the tool reads them and as a trainer matches their names.
#include <algorithm>

#include "harness.h"
#include "tool/calibration_file.h"
#include "tool/files/bytes.h"

namespace onepass::fuzz {
namespace {

using calibration::Calibration;
using calibration::Camera;
using calibration::Image;

bool is_same(const Calibration& first, const Calibration& second) {
  const auto is_same_camera = [](const Camera& a, const Camera& b) {
    return a.name == b.name && a.vignetting == b.vignetting && a.crf == b.crf && a.size == b.size;
  };
  const auto is_same_image = [](const Image& a, const Image& b) {
    return a.name == b.name && a.camera == b.camera && a.exposure == b.exposure &&
           a.color == b.color && a.group == b.group;
  };
  return std::ranges::equal(first.cameras, second.cameras, is_same_camera) &&
         std::ranges::equal(first.images, second.images, is_same_image) &&
         first.look_stops == second.look_stops && first.is_color_managed == second.is_color_managed;
}

void check_matches(const Calibration& read) {
  calibration::Names names;
  std::vector<int64_t> cameras;
  for (const Image& image : read.images) {
    names.push_back(image.name);
    cameras.push_back(image.camera);
  }
  const calibration::Matches matches =
      match(read, {std::ssize(read.cameras), std::ssize(names), {}, names, cameras}, true);
  for (int64_t frame = 0; frame < std::ssize(names); ++frame) {
    require(matches.frames[frame] == frame && matches.cameras[cameras[frame]] == cameras[frame],
            "a calibration matches its own names");
  }
}

void check(std::string_view input) {
  static const ScratchFolder folder;
  const auto read_text = [](std::string_view text) {
    folder.write("calibration.json", text);
    return tool::read_calibration(folder.path() / "calibration.json");
  };
  if (const auto read = unless_refused([&] { return read_text(input); })) {
    require(is_same(*read, read_text(tool::calibration_text(*read))), "a round trip is exact");
    check_matches(*read);
  }
}

}  // namespace
}  // namespace onepass::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  onepass::fuzz::check(onepass::tool::text_of({data, size}));
  return 0;
}
