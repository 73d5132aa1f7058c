#include "onepass/calibration/fit/pairs.h"

#include <algorithm>
#include <utility>

namespace onepass::calibration {

std::vector<PhotoPair> overlapping_pairs(const PhotoSet& set) {
  std::vector<std::vector<std::span<const Observation>>> tracks_of(set.photos.size());
  for (const Tracks* tracks : {&set.fitted, &set.held_out}) {
    for (int64_t point = 0; point < tracks->points(); ++point) {
      for (const Observation& seen : (*tracks)[point]) {
        tracks_of[seen.photo].push_back((*tracks)[point]);
      }
    }
  }
  std::vector<PhotoPair> pairs;
  std::vector<int64_t> shared(set.photos.size());
  for (int32_t first = 0; first < std::ssize(set.photos); ++first) {
    std::vector<int32_t> partners;
    for (const auto track : tracks_of[first]) {
      for (const Observation& seen : track) {
        if (seen.photo > first && shared[seen.photo]++ == 0) {
          partners.push_back(seen.photo);
        }
      }
    }
    std::ranges::sort(partners);
    for (const int32_t second : partners) {
      pairs.push_back({first, second, std::exchange(shared[second], 0)});
    }
  }
  return pairs;
}

}  // namespace onepass::calibration
