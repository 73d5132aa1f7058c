#include "tool/lens_settings.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace onepass::tool {
namespace {

// Settings this close are one. Photos too few to stand alone go further to join others.
constexpr float kSame = 0.25F;
constexpr float kNear = 0.75F;
constexpr int64_t kEnoughPhotos = 4;

// Photos that lack a value get the others', if those all have about the same.
void fill_in(std::vector<LensSetting>& settings, std::optional<float> LensSetting::* value) {
  std::optional<LensSetting> first;
  for (const LensSetting& setting : settings) {
    LensSetting only;
    only.*value = setting.*value;
    if (only.*value) {
      first = first.value_or(only);
      if (distance_between(*first, only) > kSame) {
        return;
      }
    }
  }
  for (LensSetting& setting : settings) {
    if (first && !(setting.*value)) {
      setting.*value = *first.*value;
    }
  }
}

}  // namespace

float distance_between(const LensSetting& a, const LensSetting& b) {
  if (a.focal_length.has_value() != b.focal_length.has_value() ||
      a.aperture.has_value() != b.aperture.has_value()) {
    return INFINITY;
  }
  return std::hypot(
      std::log(a.focal_length.value_or(1) / b.focal_length.value_or(1)) / std::log(1.25F),
      a.aperture.value_or(0) - b.aperture.value_or(0));
}

std::vector<LensSetting> pooled(std::vector<LensSetting> settings) {
  fill_in(settings, &LensSetting::focal_length);
  fill_in(settings, &LensSetting::aperture);
  std::map<LensSetting, int64_t> counts;
  for (const LensSetting& setting : settings) {
    ++counts[setting];
  }
  std::vector<std::pair<LensSetting, int64_t>> commonest_first(counts.begin(), counts.end());
  std::ranges::sort(commonest_first, {},
                    [](const auto& entry) { return std::pair(-entry.second, entry.first); });

  std::vector<LensSetting> pools;
  const auto nearest_to = [&](const LensSetting& setting) {
    return std::ranges::min(
        pools, {}, [&](const LensSetting& pool) { return distance_between(pool, setting); });
  };
  for (const auto& [setting, photos] : commonest_first) {
    if (pools.empty() ||
        distance_between(nearest_to(setting), setting) > (photos < kEnoughPhotos ? kNear : kSame)) {
      pools.push_back(setting);
    }
  }
  std::ranges::transform(settings, settings.begin(), nearest_to);
  return settings;
}

}  // namespace onepass::tool
