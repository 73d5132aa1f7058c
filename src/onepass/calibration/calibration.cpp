#include "onepass/calibration/calibration.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <sstream>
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

// `images` are those that the loader's camera `own` took.
int64_t camera_of(const Calibration& calibration, int64_t own, const std::vector<int64_t>& images,
                  std::vector<std::string>& warnings) {
  const Camera& first = calibration.cameras[calibration.images[images.front()].camera];
  std::map<int64_t, int64_t> uses;
  for (const int64_t place : images) {
    const Image& image = calibration.images[place];
    if (const Camera& camera = calibration.cameras[image.camera]; camera.crf != first.crf) {
      refuse("images[\"", image.name, "\"].camera is \"", camera.name,
             "\", but earlier images of camera ", own, " have \"", first.name,
             "\"; choose one with camera_names");
    }
    ++uses[image.camera];
  }
  const auto [chosen, count] =
      *std::ranges::max_element(uses, {}, [](const auto& use) { return use.second; });
  if (uses.size() > 1) {
    std::ostringstream warning;
    warning << "the images of camera " << own << " have " << uses.size()
            << " cameras in the file, which differ in vignetting. It gets that of \""
            << calibration.cameras[chosen].name << "\", which took " << count << " of the "
            << images.size() << "; choose another with camera_names";
    warnings.push_back(warning.str());
  }
  return chosen;
}

void match_through_images(const Calibration& calibration, const Layout& layout, bool allows_absent,
                          Matches& matches) {
  if (layout.cameras > 1 && !layout.frame_cameras.has_value()) {
    refuse("matching ", layout.cameras, " cameras needs camera_names or frame_cameras");
  }
  std::vector<std::vector<int64_t>> images(layout.cameras);
  for (int64_t frame = 0; frame < layout.frames; ++frame) {
    if (matches.frames[frame] != Matches::kAbsent) {
      const int64_t own = layout.frame_cameras.has_value() ? layout.frame_cameras->at(frame) : 0;
      images.at(own).push_back(matches.frames[frame]);
    }
  }
  const bool has_no_choice = layout.cameras == 1 && calibration.cameras.size() == 1;
  matches.cameras.assign(layout.cameras, has_no_choice ? 0 : Matches::kAbsent);
  for (int64_t own = 0; own < layout.cameras; ++own) {
    if (!images[own].empty()) {
      matches.cameras[own] = camera_of(calibration, own, images[own], matches.warnings);
    } else if (!has_no_choice && !allows_absent) {
      refuse("camera ", own, " took none of the images; pass camera_names");
    }
  }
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
    match_through_images(calibration, layout, allows_absent, matches);
  } else {
    matches.cameras = by_position(std::ssize(calibration.cameras), layout.cameras, cameras);
  }
  return matches;
}

}  // namespace onepass::calibration
