// A first look at the observations: rough exposures, and what they cannot determine.
#pragma once

#include "onepass/calibration/fit/fit.h"
#include "onepass/calibration/fit/groups.h"
#include "onepass/calibration/fit/unknowns.h"

namespace onepass::calibration {

struct Overlaps {
  explicit Overlaps(const PhotoSet& set);

  Groups groups;
  std::vector<int64_t> observations;  // of each photo
};

// The priors' centre, with the exposures that best explain each pair's median ratio of brightness.
// A bracket's ends are too far apart for the full solve to start from nothing.
BlockVectors starting_point(const PhotoSet& set, const Priors& priors);

Gaps find_gaps(const PhotoSet& set, const BlockVectors& start);

}  // namespace onepass::calibration
