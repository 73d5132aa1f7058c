#include "tool/fitting.h"

#include <map>
#include <set>

#include "tool/context.h"
#include "tool/error.h"
#include "tool/names.h"
#include "tool/tracks/tracks.h"

namespace onepass::tool {
namespace {

using calibration::PhotoSet;

std::string shape_of(const Description& photo) {
  return std::to_string(photo.size.width) + "x" + std::to_string(photo.size.height) +
         (photo.is_float ? " float" : "");
}

// COLMAP's camera, or else EXIF's with the photo's size. A photo that lacks the one or the other
// joins the photos like it, if they all have one camera.
std::vector<std::string> camera_names(const std::vector<Input>& inputs,
                                      const std::map<int32_t, uint32_t>& colmap_cameras) {
  std::vector<std::string> names(inputs.size());
  std::map<std::string, std::set<std::string>> cameras_of_kind;
  const auto kind_of = [](const Description& photo) {
    return (photo.capture.camera.empty() ? "" : photo.capture.camera + " ") + shape_of(photo);
  };
  const auto assign = [&](size_t index, const std::string& name) {
    names[index] = name;
    cameras_of_kind[kind_of(inputs[index].description)].insert(name);
    cameras_of_kind[shape_of(inputs[index].description)].insert(name);
  };
  for (const auto& [index, id] : colmap_cameras) {
    assign(index,
           "camera_" + std::to_string(id) + (inputs[index].description.is_float ? " float" : ""));
  }
  for (const bool has_exif : {true, false}) {
    for (size_t index = 0; index < inputs.size(); ++index) {
      const Description& photo = inputs[index].description;
      if (names[index].empty() && !inputs[index].is_skipped &&
          photo.capture.camera.empty() != has_exif) {
        const auto& alike = cameras_of_kind[kind_of(photo)];
        assign(index, alike.size() == 1 ? *alike.begin() : kind_of(photo));
      }
    }
  }
  return names;
}

PhotoSet photo_set(const std::vector<Input>& inputs, Correspondences found) {
  PhotoSet set;
  const std::vector<std::string> names = camera_names(inputs, found.colmap_cameras);
  std::map<std::string, int32_t> cameras;
  std::vector<int32_t> places(inputs.size());
  for (size_t index = 0; index < inputs.size(); ++index) {
    const Input& input = inputs[index];
    if (input.is_skipped) {
      continue;
    }
    const auto [camera, is_new] = cameras.emplace(names[index], set.cameras.size());
    if (is_new) {
      set.cameras.push_back({names[index], input.description.is_float});
    }
    places[index] = static_cast<int32_t>(set.photos.size());
    set.photos.push_back({input.name, camera->second, input.description.stops});
  }
  for (auto& [id, track] : found.tracks) {
    for (calibration::Observation& seen : track) {
      seen.photo = places[seen.photo];
    }
  }
  split_tracks(std::move(found.tracks), set);
  return set;
}

void warn_of_gaps(const PhotoSet& set, const calibration::Gaps& gaps, Report& report) {
  const auto warn = [&](const std::vector<int32_t>& places, const auto& items, const char* before,
                        const char* after) {
    std::vector<std::string> names;
    names.reserve(places.size());
    for (const int32_t place : places) {
      names.push_back(items[place].name);
    }
    if (!names.empty()) {
      report.warn(before + listed(names) + after);
    }
  };
  for (const int32_t photo : gaps.lone_photos) {
    report.warn(set.photos[photo].name +
                " overlaps no other photo, so its exposure and colour are left alone");
  }
  if (gaps.groups > 1) {
    report.warn("the photos form " + std::to_string(gaps.groups) +
                " groups that do not overlap; each keeps its own exposure and colour");
  }
  warn(gaps.cameras_without_vignetting, set.cameras, "the vignetting of ",
       " is not determined, and is left alone: points must move about the frame");
  warn(gaps.cameras_without_response, set.cameras, "the response of ",
       " is not determined, and is left at a gamma of 2.2: exposures must differ");
  if (gaps.is_power_assumed) {
    report.warn(
        "EXIF gives no exposures that match the photos, so a mid-tone gamma of 2.2 is assumed; "
        "corrected photos agree all the same, but stops are right only up to a factor");
  }
}

}  // namespace

FittedPhotos fit_photos(std::vector<Input>& inputs, const Options& options, const Visitor& visitor,
                        Report& report) {
  Correspondences found = options.colmap.empty()
                              ? tracks_of_photos(inputs, options.is_tripod, visitor, report)
                              : tracks_of_model(inputs, options.colmap, visitor, report);
  const std::string source = found.source;
  const PhotoSet set = photo_set(inputs, std::move(found));

  report.begin("Fitting, step");
  OpenCvThreads threads;
  calibration::Fit fit = calibration::fit(set, threads, [&](int) { report.advance(); });
  warn_of_gaps(set, fit.gaps, report);
  calibration::Disagreements disagreements = calibration::disagreements(set, fit.calibration);
  const auto disagreement = disagreements.whole;
  report.fitted({source, std::ssize(set.photos), std::ssize(set.cameras),
                 std::ssize(set.fitted.observations()), set.held_out.points(), fit.iterations,
                 disagreement});
  if (disagreement && disagreement->after > 1.1 * disagreement->before + 0.005) {
    stop(
        "the photos would agree less after the fit than before, so nothing was written; check "
        "that the light did not change between them, and that any COLMAP model is theirs");
  }
  return {std::move(fit.calibration), std::move(fit.gaps), overlapping_pairs(set),
          std::move(disagreements)};
}

}  // namespace onepass::tool
