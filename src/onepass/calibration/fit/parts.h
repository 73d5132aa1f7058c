// Photos that share neither a point nor a body say nothing about one another. Fitted together,
// they would still share one estimate of the noise and one assumption about the response.
#pragma once

#include <cstdint>
#include <vector>

#include "onepass/calibration/fit/observations.h"

namespace onepass::calibration {

struct Part {
  PhotoSet set;                          // with no held-out points
  std::vector<int32_t> photos, cameras;  // their places in the whole set
};

std::vector<Part> independent_parts(const PhotoSet& set);

}  // namespace onepass::calibration
