#include "onepass/calibration/fit/power.h"

#include <cmath>
#include <map>

#include "onepass/calibration/fit/median.h"
#include "onepass/calibration/look.h"
#include "onepass/isp/inverse_math.h"

namespace onepass::calibration {
namespace {

// How far the power may stray, as a share of itself.
constexpr double kPlayWithExif = 0.003;
constexpr double kPlayWithout = 0.01;

using PhotosByGroup = std::map<int64_t, std::vector<int32_t>>;

// Exposure against EXIF, by weighted least squares within each group.
struct Line {
  struct Photo {
    int32_t index;
    double weight;
    Eigen::Vector2d stops;  // by EXIF and by the photos, less the group's mean
  };

  Line(const PhotoSet& set, const PhotosByGroup& groups, const std::vector<int64_t>& weights,
       const BlockVectors& start) {
    for (const auto& [leader, members] : groups) {
      Eigen::Vector2d sum = Eigen::Vector2d::Zero();
      double total = 0;
      for (const int32_t index : members) {
        const Eigen::Vector2d stops(set.photos[index].stops.value_or(0), start(kExposure, index));
        photos.push_back({index, static_cast<double>(weights[index]), stops});
        sum += photos.back().weight * stops;
        total += photos.back().weight;
      }
      for (Photo& photo : std::span(photos).last(members.size())) {
        photo.stops -= sum / std::max(total, 1.0);
        moments += photo.weight * photo.stops * photo.stops.transpose();
      }
    }
  }

  [[nodiscard]] double slope() const { return moments(0, 1) / moments(0, 0); }
  [[nodiscard]] float miss(const Photo& photo) const {
    return static_cast<float>(std::abs(photo.stops[1] - slope() * photo.stops[0]));
  }

  // EXIF is none if the light changed, or an editor evened the photos out.
  [[nodiscard]] bool is_a_guide() const {
    constexpr double kLeastCorrelation = 0.8;
    constexpr double kLargestFactor = 1.8;
    return slope() > 1 / kLargestFactor && slope() < kLargestFactor &&
           moments(0, 1) > kLeastCorrelation * std::sqrt(moments(0, 0) * moments(1, 1));
  }

  std::vector<Photo> photos;
  Eigen::Matrix2d moments = Eigen::Matrix2d::Zero();
};

// Without the photos that lie far off it.
Line robust_line(const PhotoSet& set, const PhotosByGroup& groups, std::vector<int64_t> weights,
                 const BlockVectors& start) {
  Line first(set, groups, weights, start);
  if (!std::isfinite(first.slope())) {
    return first;
  }
  std::vector<float> misses;
  misses.reserve(first.photos.size());
  for (const Line::Photo& photo : first.photos) {
    misses.push_back(first.miss(photo));
  }
  const float far = std::max(0.2F, 4.5F * median(misses));
  for (const Line::Photo& photo : first.photos) {
    weights[photo.index] *= first.miss(photo) > far ? 0 : 1;
  }
  return {set, groups, weights, start};
}

// How many times as many stops the mid-tones span as with the usual gamma.
double mid_tone_power(const BlockVector& camera) {
  constexpr float kDark = 0.2F;
  constexpr float kLight = 0.7F;
  Look look;
  Eigen::Vector4f::Map(look.camera.crf[0].data()) = camera.tail<isp::kCrfValues>().cast<float>();
  const isp::Curve curve = isp::channel_constants(look.tables(), 0, 0).curve;
  const auto light = [&](float photo) {
    return isp::InverseResponse<float>(curve, photo).output();
  };
  return std::log(light(kLight) / light(kDark)) / (kUsualGamma * std::log(kLight / kDark));
}

}  // namespace

PowerPrior::PowerPrior(const PhotoSet& set, const Gaps& gaps, const BlockVectors& start)
    : exif_slopes_(0, start.size()) {
  Overlaps overlaps(set);
  std::map<int32_t, PhotosByGroup> groups_with_exif;
  std::map<int32_t, int64_t> observations;
  bool has_linear_photo = false;
  for (int32_t photo = 0; photo < std::ssize(set.photos); ++photo) {
    const int32_t camera = set.body_of(set.photos[photo].camera);
    if (overlaps.observations[photo] == 0) {
      continue;
    }
    has_linear_photo = has_linear_photo || set.cameras[camera].is_linear;
    if (gaps.fits_response(set, camera)) {
      observations[camera] += overlaps.observations[photo];
      if (set.photos[photo].stops) {
        groups_with_exif[camera][overlaps.groups.leader(photo)].push_back(photo);
      }
    }
  }
  for (const auto& [camera, groups] : groups_with_exif) {
    const Line line = robust_line(set, groups, overlaps.observations, start);
    if (!line.is_a_guide()) {
      continue;
    }
    const int64_t row = exif_slopes_.rows();
    exif_slopes_.conservativeResize(row + 1, start.size());
    for (const auto& [photo, weight, stops] : line.photos) {
      exif_slopes_.insert(row, int64_t{photo} * kBlockSize + kExposure) =
          weight * stops[0] / line.moments(0, 0);
    }
  }
  if (exif_slopes_.rows() == 0 && !has_linear_photo && !observations.empty()) {
    const auto busiest =
        std::ranges::max_element(observations, {}, [](const auto& entry) { return entry.second; });
    assumed_block_ = block_of_camera(set, busiest->first);
  }
}

Eigen::VectorXd PowerPrior::residuals(const BlockVectors& unknowns) const {
  if (assumed_block_) {
    return Eigen::VectorXd::Constant(
        1, std::log(mid_tone_power(unknowns.col(*assumed_block_))) / kPlayWithout);
  }
  return ((exif_slopes_ * flat(unknowns)).array() - 1) / kPlayWithExif;
}

double PowerPrior::cost(const BlockVectors& unknowns) const {
  return residuals(unknowns).squaredNorm() / 2;
}

void PowerPrior::add_to(BlockSystem& system, const BlockVectors& unknowns) const {
  system.wide_slopes = exif_slopes_ / kPlayWithExif;
  if (assumed_block_) {
    constexpr double kStep = 0.01;
    const BlockVector camera = unknowns.col(*assumed_block_);
    system.wide_slopes.resize(1, unknowns.size());
    for (int value = kResponse; value < kBlockSize; ++value) {
      const BlockVector step = kStep * BlockVector::Unit(value);
      system.wide_slopes.insert(0, *assumed_block_ * kBlockSize + value) =
          std::log(mid_tone_power(camera + step) / mid_tone_power(camera - step)) /
          (2 * kStep * kPlayWithout);
    }
  }
  system.right_side.reshaped() -= system.wide_slopes.transpose() * residuals(unknowns);
}

}  // namespace onepass::calibration
