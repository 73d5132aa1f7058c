// The stages and their derivatives are the kernels' own. Only their limits differ: a clamp has no
// slope, so it would strand whatever crosses it on the way to the solution.
#include "onepass/calibration/fit/prediction.h"

#include <algorithm>
#include <cmath>

#include "onepass/calibration/fit/unknowns.h"
#include "onepass/calibration/look.h"
#include "onepass/isp/inverse_math.h"

namespace onepass::calibration {
namespace {

namespace slot = isp::slot;

using ResponseSums = Eigen::Matrix<float, slot::kChannelCount, 1>;

// Light is compared by its logarithm, scaled to match a photo's mid-tones.
constexpr float kLogScale = 0.25F;
constexpr float kLeastLight = 0.02F;
constexpr float kTypicalTexture = 0.02F;

struct Response {
  float error, slope;
};

Response respond(const isp::Curve& curve, float light, float seen, ResponseSums& sums) {
  constexpr float kNearBlack = 1e-6F;
  constexpr float kNearWhite = 1 - 1e-4F;
  const float inside = std::clamp(light, kNearBlack, kNearWhite);
  const isp::ResponseStage<float> stage(curve, inside);
  if (inside == light) {
    return {stage.output() - seen, stage.backward(curve, 1.0F, sums.data())};
  }
  const float slope = light < inside ? 1 : 0.3F;
  return {stage.output() + slope * (light - inside) - seen, slope};
}

Response respond_linearly(float light, float seen) {
  const float inside = std::max(light, 1e-3F * seen);
  return {kLogScale * std::log(inside / seen), kLogScale / inside};
}

}  // namespace

float trust_in(const PhotoSet& set, const Observation& seen) {
  const float mean = (seen.color[0] + seen.color[1] + seen.color[2]) / 3;
  const float texture =
      seen.texture * (set.is_linear(seen) ? kLogScale / mean : 1) / kTypicalTexture;
  return 1 / (1 + texture * texture);
}

Predictor::Predictor(const PhotoSet& set, const BlockVectors& unknowns) : set_(&set) {
  const Calibration calibration = to_calibration(set, unknowns);
  for (const Image& image : calibration.images) {
    Frame& frame = frames_.emplace_back();
    frame.constants = isp::frame_constants(look_of(calibration, image).tables(), 0);
    for (int value = 0; value < isp::kColorValues; ++value) {
      std::array<Dual, isp::kColorValues> pairs;
      std::ranges::copy(image.color, pairs.begin());
      pairs[value].slope = 1;
      const auto mix = isp::colour_mix(pairs);
      for (int entry = 0; entry < 9; ++entry) {
        frame.mix_by_color(entry, value) = mix[entry / 3][entry % 3].slope;
      }
    }
  }
  for (const Camera& camera : calibration.cameras) {
    const Look look{camera, {}};
    Lens& lens = lenses_.emplace_back();
    lens.constants = isp::channel_constants(look.tables(), 0, 0);
    lens.raw_by_sum.setZero();
    for (int sum = 0; sum < slot::kChannelCount; ++sum) {
      const ResponseSums unit = ResponseSums::Unit(sum);
      for (int value = kResponse; value < kBlockSize; ++value) {
        isp::add_camera_gradient(look.tables(), 0, unit.data(), 3 * value,
                                 {.crf = lens.raw_by_sum.col(sum).data()});
      }
    }
  }
}

Residual Predictor::residual(const Observation& seen, const Point& point,
                             BlockJacobian* by_blocks) const {
  const Frame& frame = frames_[seen.photo];
  const Lens& lens = lenses_[set_->camera_of(seen)];
  const isp::VignettingStage<float> vignetting(lens.constants.falloff, seen.position);
  const float share = std::clamp(vignetting.polynomial, kLeastLight, 1.0F);
  isp::Rgb<float> lit{};
  for (int c = 0; c < 3; ++c) {
    lit[c] = std::exp(point[c]) * frame.constants.gain * share;
  }
  const isp::ColourStage<float> colour(frame.constants, lit);
  const isp::Rgb<float> linear = colour.output();

  Residual residual;
  for (int c = 0; c < 3; ++c) {
    ResponseSums response_sums = ResponseSums::Zero();
    const auto [error, slope] = set_->is_linear(seen) ? respond_linearly(linear[c], seen.color[c])
                                                      : respond(lens.constants.curve, linear[c],
                                                                seen.color[c], response_sums);
    isp::Rgb<float> grad{};
    grad[c] = slope;
    Eigen::Matrix<float, slot::kFrameCount, 1> frame_sums = decltype(frame_sums)::Zero();
    grad = colour.backward(frame.constants, grad, frame_sums.data());
    residual.value[c] = error;
    residual.by_point.row(c) << grad[0] * lit[0], grad[1] * lit[1], grad[2] * lit[2];
    if (by_blocks == nullptr) {
      continue;
    }
    const float by_log_gain = isp::dot(grad, lit);
    const float by_share = share == vignetting.polynomial ? by_log_gain / share : 0;
    const float by_centre = -2 * by_share * vignetting.slope;
    const float radius2 = vignetting.radius2;
    by_blocks->row(c)
        << frame_sums.segment<9>(slot::kMix).transpose().lazyProduct(frame.mix_by_color),
        kLn2 * by_log_gain, by_centre * vignetting.dx, by_centre * vignetting.dy,
        by_share * radius2, by_share * radius2 * radius2, by_share * radius2 * radius2 * radius2,
        lens.raw_by_sum.lazyProduct(response_sums).transpose();
  }
  return residual;
}

Point Predictor::point_behind(const Observation& seen) const {
  const isp::ChannelConstants& lens = lenses_[set_->camera_of(seen)].constants;
  const float share = isp::VignettingStage<float>(lens.falloff, seen.position).polynomial;
  const float gain = frames_[seen.photo].constants.gain * std::clamp(share, kLeastLight, 1.0F);
  Point point;
  for (int c = 0; c < 3; ++c) {
    const float light = set_->is_linear(seen)
                            ? seen.color[c]
                            : isp::InverseResponse<float>(lens.curve, seen.color[c]).output();
    point[c] = std::log(std::max(light, kSmallestNormal) / gain);
  }
  return point;
}

}  // namespace onepass::calibration
