// The regulariser and its gradient, each as the task of one team.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "onepass/core/scalar_math.h"
#include "onepass/core/team.h"
#include "onepass/isp/apply.h"
#include "onepass/isp/chromaticity.h"
#include "onepass/isp/regularizer.h"

namespace onepass::isp {

struct Penalty {
  float value = 0;
  float slope = 0;

  ONEPASS_INLINE void add(float weight, Penalty term) {
    if (weight > 0) {
      value += weight * term.value;
      slope += weight * term.slope;
    }
  }
};

ONEPASS_INLINE Penalty huber(float x, float width) {
  if (fabsf(x) < width) {
    return {x * x / (2 * width), x / width};
  }
  return {fabsf(x) - width / 2, at_most(at_least(x / width, -1.0F), 1.0F)};
}

class Regularizer {
 public:
  // The mean over frames of each colour value, then of the exposure.
  static constexpr int kFrameValues = kColorValues + 1;
  static constexpr int kChannelValues = kVignettingValues + kCrfValues;
  using FrameMeans = std::array<float, kFrameValues>;

  ONEPASS_INLINE explicit Regularizer(const RegularizerInputs& inputs) : inputs_(inputs) {}

  [[nodiscard]] ONEPASS_INLINE int64_t frames() const { return inputs_.exposure.sizes[0]; }
  [[nodiscard]] ONEPASS_INLINE int64_t cameras() const { return inputs_.crf.sizes[0]; }

  template <typename Team>
  ONEPASS_TEAM_CODE void find_means(const Team& team, FrameMeans& means) const {
    team.template sum_columns<kFrameValues>(
        frames(),
        [&](int64_t frame, int value) {
          return value == kColorValues ? inputs_.exposure(frame) : inputs_.color(frame, value);
        },
        [&](int value, float sum) {
          means[value] = frames() == 0 ? 0 : sum / static_cast<float>(frames());
        });
  }

  // One mean's share of the loss, and the loss's slope by that mean.
  [[nodiscard]] ONEPASS_INLINE Penalty of_frames(const FrameMeans& means, int value) const {
    Penalty penalty;
    if (value == kColorValues) {
      penalty.add(inputs_.weights.exposure_mean, huber(means[value], 0.1F));
      return penalty;
    }
    const OffsetMatrix to_offset = offset_matrix(value / 2);
    const auto [r, g] = to_offset(means[value & ~1], means[value | 1]);
    const Penalty of_r = huber(r, 0.005F);
    const Penalty of_g = huber(g, 0.005F);
    const auto [by_first, by_second] = to_offset(of_r.slope, of_g.slope);
    penalty.add(inputs_.weights.color_mean / kColorValues,
                value % 2 == 0 ? Penalty{of_r.value, by_first} : Penalty{of_g.value, by_second});
    return penalty;
  }

  // Likewise for one value of one channel: vignetting's five, then the response's four.
  [[nodiscard]] ONEPASS_INLINE Penalty of_camera(int64_t camera, int channel, int value) const {
    const bool is_crf = value >= kVignettingValues;
    const auto at = [&](int step) {
      return is_crf ? inputs_.crf(camera, (channel + step) % 3, value - kVignettingValues)
                    : inputs_.vignetting(camera, (channel + step) % 3, value);
    };
    const float own = at(0);
    // From differences, so that equal channels give exactly 0: Adam would amplify any residue.
    const float deviation = ((own - at(1)) + (own - at(2))) / 3;
    const Penalty variance{deviation * deviation, 2 * deviation};
    const float share = 1 / (3 * static_cast<float>(cameras()));
    const RegularizerWeights& weights = inputs_.weights;
    Penalty penalty;
    if (is_crf) {
      penalty.add(weights.crf_channel * share / kCrfValues, variance);
      return penalty;
    }
    penalty.add(weights.vig_channel * share / kVignettingValues, variance);
    if (value < 2) {
      penalty.add(weights.vig_center * share, {own * own, 2 * own});
    } else {
      penalty.add(weights.vig_non_pos * share / 3, {at_least(own, 0.0F), own > 0 ? 1.0F : 0.0F});
    }
    return penalty;
  }

 private:
  const RegularizerInputs& inputs_;
};

template <typename Team>
ONEPASS_TEAM_CODE void write_regularizer(const Team& team, const RegularizerInputs& inputs,
                                         float* loss) {
  ONEPASS_TEAM_SHARED Regularizer::FrameMeans means;
  ONEPASS_TEAM_SHARED std::array<float, Regularizer::kChannelValues> of_cameras;
  const Regularizer regularizer(inputs);
  regularizer.find_means(team, means);
  team.template sum_columns<Regularizer::kChannelValues, 1>(
      3 * regularizer.cameras(),
      [&](int64_t row, int value) {
        return regularizer.of_camera(row / 3, static_cast<int>(row % 3), value).value;
      },
      [&](int value, float sum) { of_cameras[value] = sum; });
  static_assert(Regularizer::kFrameValues == Regularizer::kChannelValues);
  team.template sum_rows<1, Regularizer::kFrameValues>(
      [&](int, int value) { return regularizer.of_frames(means, value).value + of_cameras[value]; },
      [&](int, float sum) { *loss = sum; });
}

template <typename Team>
ONEPASS_TEAM_CODE void write_regularizer_gradients(const Team& team,
                                                   const RegularizerInputs& inputs, float scale,
                                                   const RegularizerGradients& gradients) {
  ONEPASS_TEAM_SHARED Regularizer::FrameMeans means;
  ONEPASS_TEAM_SHARED Regularizer::FrameMeans slopes;
  const Regularizer regularizer(inputs);
  const int64_t frames = regularizer.frames();
  regularizer.find_means(team, means);
  team.for_each(Regularizer::kFrameValues, [&](int64_t value) {
    slopes[value] = scale * regularizer.of_frames(means, static_cast<int>(value)).slope /
                    static_cast<float>(frames);
  });
  team.for_each(frames,
                [&](int64_t frame) { gradients.exposure.set(frame, slopes[kColorValues]); });
  team.for_each(frames * kColorValues,
                [&](int64_t index) { gradients.color.set(index, slopes[index % kColorValues]); });
  team.for_each(regularizer.cameras() * 3 * Regularizer::kChannelValues, [&](int64_t index) {
    const int64_t row = index / Regularizer::kChannelValues;
    const auto value = static_cast<int>(index % Regularizer::kChannelValues);
    const float slope =
        scale * regularizer.of_camera(row / 3, static_cast<int>(row % 3), value).slope;
    if (value < kVignettingValues) {
      gradients.vignetting.set(row * kVignettingValues + value, slope);
    } else {
      gradients.crf.set(row * kCrfValues + value - kVignettingValues, slope);
    }
  });
}

struct RegularizerForward {
  static constexpr int kThreads = 512;
  RegularizerInputs inputs;
  float* loss;

  template <typename Team>
  ONEPASS_TEAM_CODE void operator()(const Team& team, int64_t /*task*/) const {
    write_regularizer(team, inputs, loss);
  }
};

struct RegularizerBackward {
  static constexpr int kThreads = 512;
  RegularizerInputs inputs;
  const float* upstream;
  RegularizerGradients gradients;

  template <typename Team>
  ONEPASS_TEAM_CODE void operator()(const Team& team, int64_t /*task*/) const {
    write_regularizer_gradients(team, inputs, *upstream, gradients);
  }
};

}  // namespace onepass::isp
