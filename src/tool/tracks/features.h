// Tracks for photos with no model: SIFT features, matched in pairs and checked for geometry.
#pragma once

#include "onepass/calibration/fit/split.h"
#include "tool/report.h"
#include "tool/tracks/patches.h"

namespace onepass::tool {

// The strongest come first.
struct Features {
  std::vector<cv::Point2f> places;  // in the shrunken photo that they were found in
  std::vector<std::optional<calibration::Observation>> colors;
  cv::Mat descriptors;  // a row of bytes for each
};

struct PairMatches {
  int32_t first = 0, second = 0;             // photos
  std::vector<std::pair<int, int>> matches;  // their features
  bool has_moved = false;
};

Features find_features(const Photo& photo, const Patches& patches);

// Only the pairs that overlap.
std::vector<PairMatches> match_features(const std::vector<Features>& photos, Report& report);

std::vector<calibration::FoundTrack> tracks_of_matches(const std::vector<Features>& photos,
                                                       const std::vector<PairMatches>& pairs);

}  // namespace onepass::tool
