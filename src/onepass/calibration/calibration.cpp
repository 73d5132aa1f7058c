#include "onepass/calibration/calibration.h"

#include <algorithm>
#include <numeric>
#include <string_view>
#include <unordered_map>

#include "onepass/calibration/error.h"

namespace onepass::calibration {
namespace {

template <typename Entry>
std::vector<int64_t> by_name(const std::vector<Entry>& entries, const Names& names,
                             const char* field, bool allows_absent) {
  std::unordered_map<std::string_view, int64_t> places;
  for (int64_t place = 0; place < std::ssize(entries); ++place) {
    places.emplace(entries[place].name, place);
  }
  std::vector<int64_t> found;
  for (const std::string& name : names) {
    const auto entry = places.find(name);
    if (entry == places.end() && !allows_absent) {
      refuse(field, "[\"", name, "\"] is missing",
             entries.empty() ? "" : "; the file has names such as \"" + entries[0].name + "\"");
    }
    found.push_back(entry == places.end() ? Matches::kAbsent : entry->second);
  }
  return found;
}

std::vector<int64_t> by_position(int64_t stored, int64_t wanted, const char* field) {
  if (stored != wanted) {
    refuse(field, " has ", stored, " entries, expected ", wanted);
  }
  std::vector<int64_t> places(wanted);
  std::iota(places.begin(), places.end(), 0);
  return places;
}

std::vector<int64_t> through_images(const Calibration& calibration, const Layout& layout,
                                    const std::vector<int64_t>& frames, bool allows_absent) {
  if (layout.cameras > 1 && !layout.frame_cameras.has_value()) {
    refuse("matching ", layout.cameras, " cameras needs camera_names or frame_cameras");
  }
  const bool has_no_choice = layout.cameras == 1 && calibration.cameras.size() == 1;
  std::vector<int64_t> cameras(layout.cameras, has_no_choice ? 0 : Matches::kAbsent);
  for (int64_t frame = 0; frame < layout.frames; ++frame) {
    if (frames[frame] == Matches::kAbsent) {
      continue;
    }
    const Image& image = calibration.images[frames[frame]];
    const int64_t own = layout.frame_cameras.has_value() ? layout.frame_cameras->at(frame) : 0;
    if (cameras.at(own) != Matches::kAbsent && cameras[own] != image.camera) {
      refuse("images[\"", image.name, "\"].camera is \"", calibration.cameras[image.camera].name,
             "\", but earlier images of camera ", own, " have \"",
             calibration.cameras[cameras[own]].name, "\"; choose one with camera_names");
    }
    cameras[own] = image.camera;
  }
  const auto absent = std::ranges::find(cameras, Matches::kAbsent);
  if (absent != cameras.end() && !allows_absent) {
    refuse("camera ", absent - cameras.begin(), " took none of the images; pass camera_names");
  }
  return cameras;
}

}  // namespace

Matches match(const Calibration& calibration, const Layout& layout, bool allows_absent) {
  Matches matches;
  if (!calibration.names_images) {
    matches.frames =
        by_position(std::ssize(calibration.images), layout.frames, "exposure.per_frame");
  } else if (layout.image_names.has_value()) {
    matches.frames = by_name(calibration.images, *layout.image_names, "images", allows_absent);
  } else {
    refuse("its images are keyed by name, so pass image_names");
  }
  const char* cameras = calibration.names_images ? "cameras" : "vignetting.by_camera";
  if (layout.camera_names.has_value()) {
    matches.cameras = by_name(calibration.cameras, *layout.camera_names, cameras, allows_absent);
  } else if (calibration.names_images) {
    matches.cameras = through_images(calibration, layout, matches.frames, allows_absent);
  } else {
    matches.cameras = by_position(std::ssize(calibration.cameras), layout.cameras, cameras);
  }
  return matches;
}

}  // namespace onepass::calibration
