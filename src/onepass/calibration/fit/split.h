// Divides the tracks that were found between the fit and its check.
#pragma once

#include <vector>

#include "onepass/calibration/fit/observations.h"

namespace onepass::calibration {

struct FoundTrack {
  uint64_t id;
  std::vector<Observation> observations;
};

// Points with an odd id are held out, unless a photo has too few others. The fit takes no more than
// it has use for, and a photo with only a handful of points takes no part.
void split_tracks(std::vector<FoundTrack> tracks, PhotoSet& set);

}  // namespace onepass::calibration
