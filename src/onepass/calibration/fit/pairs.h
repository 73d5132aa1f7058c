// Which photos overlap, and by how much.
#pragma once

#include <cstdint>
#include <vector>

#include "onepass/calibration/fit/observations.h"

namespace onepass::calibration {

struct PhotoPair {
  int32_t first, second;  // first < second
  int64_t points;         // that both show, fitted or held out
};

// In order of first and then second. A point that many photos show ties each to only a few of the
// others, so the pairs grow in step with the photos.
std::vector<PhotoPair> overlapping_pairs(const PhotoSet& set);

}  // namespace onepass::calibration
