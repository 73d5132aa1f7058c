// Finds which photos overlap, and the tracks that follow from that.
#pragma once

#include "tool/report.h"
#include "tool/tracks/comparison.h"

namespace onepass::tool {

struct MatchedPair {
  int32_t first, second;  // photos
  std::vector<Match> matches;
};

struct Overlaps {
  // The photos from each place where the camera stood still for more than one.
  std::vector<std::vector<int32_t>> stands;
  std::vector<MatchedPair> moved;
};

// Photos that are `known` already have their tracks, and are not compared with one another. The
// result does not depend on the number of threads.
Overlaps find_overlaps(const std::vector<View>& views, const std::vector<int32_t>& known,
                       Report& report);

void add_tracks_of_matches(const std::vector<View>& views, const std::vector<MatchedPair>& pairs,
                           std::vector<calibration::FoundTrack>& tracks);

}  // namespace onepass::tool
