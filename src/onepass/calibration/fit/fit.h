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
  std::vector<int32_t> lone_photos;  // each is a group of its own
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

// The RMS difference between a point's colours and their mean, as a share of the contrast between
// points, so that flattening the photos gains nothing.
struct Disagreement {
  double before, after;
};

// On the held-out points, if there are any.
std::optional<Disagreement> disagreement(const PhotoSet& set, const Calibration& calibration);

}  // namespace onepass::calibration
