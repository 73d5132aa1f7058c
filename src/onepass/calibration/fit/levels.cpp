#include "onepass/calibration/fit/levels.h"

#include <map>

#include "onepass/calibration/fit/median.h"
#include "onepass/calibration/fit/survey.h"

namespace onepass::calibration {
namespace {

// What EXIF says of the exposures of one body's photos in one group.
class ExifScale {
 public:
  void add(float stops, float exposure) {
    offsets_.push_back(exposure - stops);
    least_ = std::min(least_, stops);
    most_ = std::max(most_, stops);
  }

  // Nothing if EXIF does not follow the fitted exposures. Nor if it is far outside their range: it
  // then more likely tells of other light than of a darker or brighter photo.
  [[nodiscard]] std::optional<float> exposure_for(float stops) const {
    constexpr float kFurthestOutside = 1;
    constexpr float kLargestUsualMiss = 0.25F;
    std::vector<float> misses = offsets_;
    const float offset = median(misses);
    for (float& miss : misses) {
      miss = std::abs(miss - offset);
    }
    if (stops < least_ - kFurthestOutside || stops > most_ + kFurthestOutside ||
        median(misses) > kLargestUsualMiss) {
      return std::nullopt;
    }
    return stops + offset;
  }

 private:
  std::vector<float> offsets_;
  float least_ = INFINITY, most_ = -INFINITY;
};

// Each joins the group of the nearest photo by name that its body took.
void set_from_exif(const PhotoSet& set, std::vector<int64_t>& groups, Gaps& gaps,
                   BlockVectors& unknowns) {
  std::map<int32_t, std::vector<int32_t>> fitted_by_body;
  std::map<std::pair<int32_t, int64_t>, ExifScale> scales;
  for (int32_t photo = 0; photo < std::ssize(set.photos); ++photo) {
    const auto stops = set.photos[photo].stops;
    if (stops && !std::ranges::binary_search(gaps.lone_photos, photo)) {
      const int32_t body = set.body_of(set.photos[photo].camera);
      fitted_by_body[body].push_back(photo);
      scales[{body, groups[photo]}].add(*stops, static_cast<float>(unknowns(kExposure, photo)));
    }
  }
  for (const int32_t photo : gaps.lone_photos) {
    const auto stops = set.photos[photo].stops;
    const int32_t body = set.body_of(set.photos[photo].camera);
    if (!stops || !fitted_by_body.contains(body)) {
      continue;
    }
    const int64_t group = groups[std::ranges::min(
        fitted_by_body[body], {}, [&](int32_t other) { return std::abs(other - photo); })];
    if (const auto exposure = scales[{body, group}].exposure_for(*stops)) {
      unknowns(kExposure, photo) = *exposure;
      groups[photo] = group;
      gaps.photos_set_from_exif.push_back(photo);
    }
  }
  std::erase_if(gaps.lone_photos, [&](int32_t photo) {
    return std::ranges::binary_search(gaps.photos_set_from_exif, photo);
  });
}

std::vector<BlockVector> means_by_group(const std::vector<int64_t>& groups,
                                        const std::vector<int32_t>& left_out,
                                        const BlockVectors& unknowns) {
  std::vector<BlockVector> means(groups.size(), BlockVector::Zero());
  std::vector<double> counts(groups.size());
  for (int32_t photo = 0; photo < std::ssize(groups); ++photo) {
    if (!std::ranges::binary_search(left_out, photo)) {
      BlockVector& mean = means[groups[photo]];
      mean += (unknowns.col(photo) - mean) / ++counts[groups[photo]];
    }
  }
  return means;
}

}  // namespace

std::vector<int64_t> settle_levels(const PhotoSet& set, Gaps& gaps, BlockVectors& unknowns) {
  std::vector<int64_t> groups(set.photos.size());
  const BlockVector overall = means_by_group(groups, gaps.lone_photos, unknowns)[0];
  unknowns(Eigen::all, gaps.lone_photos).colwise() = overall;

  Overlaps overlaps(set);
  for (int64_t photo = 0; photo < std::ssize(groups); ++photo) {
    groups[photo] = overlaps.groups.leader(photo);
  }
  if (set.is_one_scene) {
    set_from_exif(set, groups, gaps, unknowns);
  }
  const auto fitted_means = means_by_group(groups, gaps.photos_set_from_exif, unknowns);
  for (const int32_t photo : gaps.photos_set_from_exif) {
    unknowns.col(photo).head<isp::kColorValues>() =
        fitted_means[groups[photo]].head<isp::kColorValues>();
  }
  // Between groups, EXIF tells how much light there was, not how bright the photos are.
  const auto means = means_by_group(groups, {}, unknowns);
  for (int64_t photo = 0; photo < std::ssize(groups); ++photo) {
    unknowns(kExposure, photo) -= means[groups[photo]][kExposure];
  }
  return groups;
}

}  // namespace onepass::calibration
