// How bright each group of photos is, which their overlaps cannot tell.
#pragma once

#include "onepass/calibration/fit/fit.h"
#include "onepass/calibration/fit/unknowns.h"

namespace onepass::calibration {

// Makes each group's mean exposure 0, as a trainer's is, and gives lone photos the others' mean
// colour. A lone photo that belongs with the others joins a group by its EXIF where that is safe,
// and moves to `photos_set_from_exif`. Returns each photo's group, as the number of a photo in it.
std::vector<int64_t> settle_levels(const PhotoSet& set, Gaps& gaps, BlockVectors& unknowns);

}  // namespace onepass::calibration
