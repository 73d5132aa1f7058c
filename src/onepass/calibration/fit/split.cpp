#include "onepass/calibration/fit/split.h"

#include <algorithm>
#include <random>

#include "onepass/core/index.h"

namespace onepass::calibration {
namespace {

constexpr int64_t kTooFew = 6;
constexpr int64_t kFew = 40;
constexpr int64_t kPlenty = 1500;
// Eliminating a point costs the square of its track's length.
constexpr int64_t kLongestTrack = 16;

void drop_scarce_photos(std::vector<FoundTrack>& tracks, size_t photos) {
  std::vector<int64_t> counts(photos);
  for (auto& [id, track] : tracks) {
    // A model may see a point twice in one photo.
    std::ranges::sort(track, {}, &Observation::photo);
    track.erase(std::ranges::unique(track, {}, &Observation::photo).begin(), track.end());
    for (const Observation& seen : track) {
      counts[seen.photo] += track.size() > 1 ? 1 : 0;
    }
  }
  for (auto& [id, track] : tracks) {
    std::erase_if(track, [&](const Observation& seen) { return counts[seen.photo] < kTooFew; });
  }
  std::erase_if(tracks, [](const FoundTrack& track) { return track.observations.size() < 2; });
}

// A long track becomes several, each a random choice of its photos.
void add_in_parts(std::span<Observation> track, std::mt19937& random, Tracks& tracks) {
  const int64_t length = std::ssize(track);
  const int64_t parts = ceil_div(length, kLongestTrack);
  if (parts > 1) {
    std::ranges::shuffle(track, random);
  }
  for (int64_t part = 0; part < parts; ++part) {
    const int64_t start = length * part / parts;
    tracks.add(track.subspan(start, length * (part + 1) / parts - start));
  }
}

}  // namespace

void split_tracks(std::vector<FoundTrack> tracks, PhotoSet& set) {
  drop_scarce_photos(tracks, set.photos.size());
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the same photos must give the same fit
  std::mt19937 random(0);
  std::ranges::shuffle(tracks, random);
  std::vector<int64_t> counts(set.photos.size());
  for (const bool is_odd : {false, true}) {
    for (auto& [id, track] : tracks) {
      if ((id % 2 == 1) != is_odd) {
        continue;
      }
      const auto is_needed = [&](const Observation& seen) {
        return counts[seen.photo] < (is_odd ? kFew : kPlenty);
      };
      if (std::ranges::any_of(track, is_needed)) {
        add_in_parts(track, random, set.fitted);
        for (const Observation& seen : track) {
          ++counts[seen.photo];
        }
      } else {
        set.held_out.add(track);
      }
    }
  }
}

}  // namespace onepass::calibration
