// Fits the camera model to overlapping photos. docs/photo-fit.md describes the method.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <vector>

#include "onepass/calibration/calibration.h"
#include "onepass/calibration/fit/observations.h"
#include "onepass/core/context.h"

namespace onepass::calibration {

// What the photos cannot tell, and the fit therefore leaves alone.
struct Gaps {
  std::vector<int32_t> lone_photos;           // each is a group of its own
  std::vector<int32_t> photos_set_from_exif;  // they overlap none either, but are in a group
  std::vector<int32_t> cameras_without_vignetting, cameras_without_response;
  int64_t groups = 0;             // of photos that overlap; each has a mean exposure of 0
  bool is_power_assumed = false;  // see power.h

  [[nodiscard]] bool fits_response(const PhotoSet& set, int32_t camera) const {
    return !set.cameras[camera].is_linear &&
           !std::ranges::binary_search(cameras_without_response, camera);
  }
};

struct Fit {
  Calibration calibration;
  Gaps gaps;
  int iterations = 0;
};

// The result does not depend on the number of threads.
Fit fit(const PhotoSet& set, ThreadPool& threads,
        const std::function<void(int)>& on_iteration = {});

// How far a point's colour in one photo is from what the other photos predict for it: as they are,
// and then through the calibration. It is an RMS, as a share of the contrast between points. Both
// are measured in the photos as they were taken, so no way of washing them out can lower it.
struct Disagreement {
  double before, after;
};

// Each is absent where too few points were held out.
struct Disagreements {
  std::optional<Disagreement> whole;
  std::vector<std::optional<Disagreement>> photos;
};

Disagreements disagreements(const PhotoSet& set, const Calibration& calibration);

}  // namespace onepass::calibration
