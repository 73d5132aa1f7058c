#include "tool/fitting.h"

#include "tool/context.h"
#include "tool/error.h"
#include "tool/names.h"
#include "tool/tracks/tracks.h"

namespace onepass::tool {
namespace {

using calibration::PhotoSet;

Correspondences correspondences_of(std::vector<Input>& inputs, const Options& options,
                                   const Visitor& visitor, Report& report) {
  if (!options.colmap.empty()) {
    return tracks_of_model(inputs, options.colmap, visitor, report);
  }
  return (options.is_tripod ? tracks_of_tripod : tracks_of_photos)(inputs, visitor, report);
}

PhotoSet photo_set(const std::vector<Input>& inputs, Correspondences found) {
  PhotoSet set;
  set.is_one_scene = found.source == "colmap";
  const std::vector<int32_t> cameras = group_by_camera(inputs, found.photos, set);
  std::vector<int32_t> places(inputs.size());
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (const Input& input = inputs[index]; !input.is_skipped) {
      places[index] = static_cast<int32_t>(set.photos.size());
      set.photos.push_back({input.name, cameras[index], input.description.stops});
    }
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
  warn(gaps.photos_set_from_exif, set.photos, "no overlap was found for ",
       ", so exposure is set from EXIF there, and colour is left alone");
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
  Correspondences found = correspondences_of(inputs, options, visitor, report);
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
        "that they are not nearly black, that the light did not change between them, and that any "
        "COLMAP model is theirs");
  }
  return {std::move(fit.calibration), std::move(fit.gaps), overlapping_pairs(set),
          std::move(disagreements)};
}

}  // namespace onepass::tool
