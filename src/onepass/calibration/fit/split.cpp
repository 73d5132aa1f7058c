#include "onepass/calibration/fit/split.h"

#include <algorithm>
#include <random>
#include <unordered_map>

#include "onepass/core/index.h"

namespace onepass::calibration {
namespace {

constexpr int64_t kTooFew = 6;
constexpr int64_t kFew = 40;
// A large set fixes its cameras many times over, so each photo needs only enough for itself.
constexpr int64_t kMostPlenty = 1500;
constexpr int64_t kLeastPlenty = 150;
constexpr int64_t kObservationsOfASet = 100'000;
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

// Mixes the bits of a number, as SplitMix64 does.
uint64_t scrambled(uint64_t number) {
  number = (number ^ number >> 30) * 0xbf58476d1ce4e5b9;
  number = (number ^ number >> 27) * 0x94d049bb133111eb;
  return number ^ number >> 31;
}

// Cuts a long track into several, after sorting its photos into one of a few orders. Their own
// order joins the frames of a bracket, and the others join those far apart. With an order for every
// track, every frame of a time-lapse would meet every other, and fill the system.
std::vector<std::span<const Observation>> parts_of(FoundTrack& track) {
  constexpr uint64_t kOrders = 4;
  const std::span observations(track.observations);
  const int64_t length = std::ssize(observations);
  const int64_t count = ceil_div(length, kLongestTrack);
  if (const uint64_t order = scrambled(track.id) % kOrders; count > 1 && order > 0) {
    std::ranges::sort(observations, {},
                      [&](const Observation& seen) { return scrambled(order << 32 | seen.photo); });
  }
  std::vector<std::span<const Observation>> parts;
  for (int64_t part = 0; part < count; ++part) {
    const int64_t start = length * part / count;
    parts.emplace_back(observations.subspan(start, length * (part + 1) / count - start));
  }
  return parts;
}

// Tracks, with how many of them each photo has.
class Share {
 public:
  Share(Tracks& tracks, size_t photos) : tracks_(&tracks), counts_(photos) {}

  [[nodiscard]] bool has_fewer(std::span<const Observation> track, int64_t count) const {
    return std::ranges::any_of(
        track, [&](const Observation& seen) { return counts_[seen.photo] < count; });
  }

  void add(std::span<const Observation> track) {
    tracks_->add(track);
    for (const Observation& seen : track) {
      ++counts_[seen.photo];
    }
  }

 private:
  Tracks* tracks_;
  std::vector<int64_t> counts_;
};

// Two strips may meet at only a few points, which must be kept however many the photos have.
class Bridges {
 public:
  // Counts the track, and tells whether it is among the first between any two of its photos.
  bool add(std::span<const Observation> track) {
    constexpr int32_t kEnough = 12;
    bool is_needed = false;
    for (size_t next = 1; next < track.size(); ++next) {
      const auto [first, second] = std::minmax(track[next - 1].photo, track[next].photo);
      is_needed |= ++counts_[int64_t{first} << 32 | second] <= kEnough;
    }
    return is_needed;
  }

 private:
  std::unordered_map<int64_t, int32_t> counts_;
};

}  // namespace

void split_tracks(std::vector<FoundTrack> tracks, PhotoSet& set) {
  drop_scarce_photos(tracks, set.photos.size());
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the same photos must give the same fit
  std::mt19937 random(0);
  std::ranges::shuffle(tracks, random);
  const int64_t plenty =
      std::clamp(kObservationsOfASet / std::ssize(set.photos), kLeastPlenty, kMostPlenty);
  Share fitted(set.fitted, set.photos.size());
  Share held_out(set.held_out, set.photos.size());
  Bridges bridges;
  for (const bool is_odd : {false, true}) {
    for (FoundTrack& track : tracks) {
      if ((track.id % 2 == 1) != is_odd) {
        continue;
      }
      for (const auto part : parts_of(track)) {
        if (is_odd ? fitted.has_fewer(part, kFew)
                   : bridges.add(part) || fitted.has_fewer(part, plenty)) {
          fitted.add(part);
        } else if (held_out.has_fewer(part, plenty)) {
          held_out.add(part);
        }
      }
    }
  }
}

}  // namespace onepass::calibration
