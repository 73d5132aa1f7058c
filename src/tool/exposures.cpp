#include "tool/exposures.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

namespace onepass::tool {
namespace {

// Whether a photo has an ISO, and an f-number.
using Known = std::pair<bool, bool>;

Known known_of(const Exposure& tags) {
  return {tags.sensitivity.has_value(), tags.aperture.has_value()};
}

// The tags of an output tell how it should look, or what it was made from, but not how it was
// taken.
bool has_camera_exposure(const Input& input) {
  return input.description.exposure.shutter && input.description.passes == 0;
}

// The photo's own, or else the mean of those that have one.
class Setting {
 public:
  Setting(const std::vector<Exposure>& group, std::optional<float> Exposure::* member)
      : member_(member) {
    float count = 0;
    for (const Exposure& tags : group) {
      mean_ += (tags.*member).value_or(0);
      count += tags.*member ? 1.0F : 0.0F;
    }
    mean_ /= std::max(count, 1.0F);
  }

  [[nodiscard]] float of(const Exposure& tags) const { return (tags.*member_).value_or(mean_); }

 private:
  std::optional<float> Exposure::* member_;
  float mean_ = 0;
};

void retime_group(const std::vector<Brightening>& photos, const std::vector<size_t>& members,
                  std::vector<std::optional<double>>& seconds) {
  constexpr float kSameStops = 1e-4F;
  constexpr float kUnseenStops = 0.02F;
  std::vector<Exposure> tags(members.size());
  std::ranges::transform(members, tags.begin(), [&](size_t index) { return photos[index].tags; });
  const Setting sensitivity(tags, &Exposure::sensitivity);
  const Setting aperture(tags, &Exposure::aperture);
  const auto recorded = [&](size_t index) {
    const Exposure& own = photos[index].tags;
    return own.shutter.value_or(0) + sensitivity.of(own) + aperture.of(own);
  };
  const auto corrected = [&](size_t index) { return recorded(index) + photos[index].stops; };

  // Tags and fit never agree exactly. Were each photo's time only scaled, a trainer would apply
  // what remained of the difference.
  std::vector<size_t> order = members;
  std::ranges::sort(order, {}, corrected);
  // A photo that keeps its brightness, as the reference does, may be copied with its tags.
  const auto moved = [&](size_t index) { return std::abs(photos[index].stops); };
  const size_t stillest = std::ranges::min(members, {}, moved);
  const float shared =
      corrected(moved(stillest) < kUnseenStops ? stillest : order[order.size() / 2]);
  for (const size_t index : members) {
    if (const float change = shared - recorded(index); std::abs(change) > kSameStops) {
      const double stops = double{photos[index].tags.shutter.value_or(0)} + change;
      seconds[index] = std::clamp(std::exp2(stops), 1e-7, 1e5);
    }
  }
}

}  // namespace

// A missing ISO or f-number may be anything, so only photos that lack the same ones compare. The
// fit finds the others' exposures from their pixels.
void find_comparable_stops(std::vector<Input>& inputs) {
  constexpr int64_t kEnoughForALine = 3;
  constexpr Known kComplete{true, true};
  std::map<Known, int64_t, std::greater<>> counts{{kComplete, 0}};
  for (const Input& input : inputs) {
    counts[known_of(input.description.exposure)] += has_camera_exposure(input) ? 1 : 0;
  }
  const Known chosen =
      counts[kComplete] >= kEnoughForALine
          ? kComplete
          : std::ranges::max_element(counts, {}, &decltype(counts)::value_type::second)->first;
  for (Input& input : inputs) {
    const Exposure& tags = input.description.exposure;
    if (has_camera_exposure(input) && known_of(tags) == chosen) {
      input.description.stops =
          tags.shutter.value_or(0) + tags.sensitivity.value_or(0) + tags.aperture.value_or(0);
    }
  }
}

std::vector<std::optional<double>> agreeing_shutter_seconds(
    const std::vector<Brightening>& photos) {
  std::map<int64_t, std::vector<size_t>> groups;
  for (size_t index = 0; index < photos.size(); ++index) {
    if (photos[index].tags.shutter) {
      groups[photos[index].group].push_back(index);
    }
  }
  std::vector<std::optional<double>> seconds(photos.size());
  for (const auto& [group, members] : groups) {
    retime_group(photos, members, seconds);
  }
  return seconds;
}

}  // namespace onepass::tool
