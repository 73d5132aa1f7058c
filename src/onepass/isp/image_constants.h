// What depends on the parameters alone: the constants that every pixel of an image shares, and the
// chain rule from per-image gradient sums back to the parameters.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "onepass/core/dual.h"
#include "onepass/core/scalar_math.h"
#include "onepass/isp/apply.h"
#include "onepass/isp/chromaticity.h"

namespace onepass::isp {

template <typename V>
using Rgb = std::array<V, 3>;

struct FrameConstants {
  float gain;
  Rgb<Rgb<float>> mix;  // [output channel][input channel]
};

struct Falloff {
  float centre_x, centre_y, alpha1, alpha2, alpha3;
};

// The toe rises from black and the shoulder falls from white, each as height * base ^ exponent,
// where the base runs from 0 at that end to 1 where they meet. Their heights add up to 1.
template <typename V>
struct alignas(std::max<size_t>(16, alignof(V))) CurveArm {
  V base_slope, base_offset, exponent, log2_height;
  // The derivatives of ln(height) and ln(base) by the logits of the toe's height and span.
  V height_rate, base_rate;
};

struct Curve {
  std::array<CurveArm<float>, 2> arms;  // shoulder, toe: indexed by whether a value is on the toe
  float toe_span, toe_height, gamma;
};

struct ChannelConstants {
  Falloff falloff;
  Curve curve;
};

struct ImageConstants {
  FrameConstants frame;
  Rgb<ChannelConstants> channels;
};

// Where each sum over an image's pixels sits. They are gradients up to constant factors, which the
// chain rule applies once.
namespace slot {
inline constexpr int kLogGain = 0;
inline constexpr int kMix = 1;  // 9, row by row
inline constexpr int kFrameCount = 10;

// From the start of a channel's slots.
inline constexpr int kCentreX = 0, kCentreY = 1, kAlpha1 = 2, kAlpha2 = 3, kAlpha3 = 4;
inline constexpr int kToe = 5, kShoulder = 6, kGamma = 7, kHeightLogit = 8, kSpanLogit = 9;
inline constexpr int kChannelCount = 10;

inline constexpr int kCameraCount = 3 * kChannelCount;
inline constexpr int kCount = kFrameCount + kCameraCount;
}  // namespace slot

template <typename V>
using GradientSums = std::array<V, slot::kCount>;

// An index out of range runs the frame's stages with a gain of NaN.
struct ImageRows {
  static constexpr int64_t kNeutralFrame = -3;

  int64_t frame;
  int64_t camera;

  ONEPASS_INLINE ImageRows(const ApplyInputs& inputs, int64_t image)
      : frame(inputs.frame[image]), camera(inputs.camera[image]) {
    if (camera == RowChoice::kOutOfRange) {
      frame = RowChoice::kOutOfRange;
    } else if (inputs.has_neutral_frame && has_camera() && !has_frame()) {
      frame = kNeutralFrame;
    }
  }
  [[nodiscard]] ONEPASS_INLINE bool has_frame() const { return frame != RowChoice::kSkip; }
  [[nodiscard]] ONEPASS_INLINE bool has_camera() const { return camera >= 0; }
};

// Takes a pixel position to the coordinates that vignetting uses.
struct SensorMapping {
  float half_width, half_height, scale;

  ONEPASS_INLINE SensorMapping(int64_t width, int64_t height)
      : half_width(0.5F * static_cast<float>(width)),
        half_height(0.5F * static_cast<float>(height)),
        scale(0.5F / at_least(half_width, half_height)) {}
  ONEPASS_INLINE explicit SensorMapping(const ApplyInputs& inputs)
      : SensorMapping(inputs.sensor_width, inputs.sensor_height) {}

  template <typename V>
  ONEPASS_INLINE std::array<V, 2> operator()(V x, V y) const {
    return {(x - half_width) * scale, (y - half_height) * scale};
  }
};

// The colour homography as a matrix on (R, G, B). Its columns are the three moved primaries,
// weighted by the barycentric coordinates of the moved neutral point, so no system needs solving.
// Zero offsets give exactly the identity, and a pure primary keeps its exact zeros.
template <typename S>
ONEPASS_INLINE Rgb<Rgb<S>> colour_mix(const std::array<S, kColorValues>& pairs) {
  struct Point {
    S r, g;
  };
  const auto offset = [&](int point) {
    const size_t first = size_t{2} * point;
    const auto [r, g] = offset_matrix(point)(pairs[first], pairs[first + 1]);
    return Point{r, g};
  };
  const Point blue = offset(0);
  Point red = offset(1);
  Point green = offset(2);
  const Point neutral = offset(3);
  red.r = red.r + 1.0F;
  green.g = green.g + 1.0F;

  // Three times the true distance, because a float cannot hold the neutral point's 1/3.
  const auto from_neutral = [&](Point point) {
    return Point{3.0F * (point.r - neutral.r) - 1.0F, 3.0F * (point.g - neutral.g) - 1.0F};
  };
  const auto area = [&](Point first, Point second) {
    const Point a = from_neutral(first);
    const Point b = from_neutral(second);
    return a.r * b.g - a.g * b.r;
  };
  const S blue_area = area(red, green);
  const S red_weight = area(green, blue) / blue_area;
  const S green_weight = area(blue, red) / blue_area;
  return {{{red_weight * red.r, green_weight * green.r, blue.r},
           {red_weight * red.g, green_weight * green.g, blue.g},
           {red_weight * (1.0F - red.r - red.g), green_weight * (1.0F - green.r - green.g),
            1.0F - blue.r - blue.g}}};
}

ONEPASS_INLINE FrameConstants frame_constants(const Tables<const float>& tables, int64_t frame) {
  std::array<float, kColorValues> pairs{};
  if (frame < 0) {
    return {frame == ImageRows::kNeutralFrame ? 1.0F : kNaN, colour_mix(pairs)};
  }
  ONEPASS_UNROLL
  for (int value = 0; value < kColorValues; ++value) {
    pairs[value] = tables.color[frame * kColorValues + value];
  }
  return {exp2f(tables.exposure[frame]), colour_mix(pairs)};
}

ONEPASS_INLINE float sigmoid(float raw) { return 1.0F / (1.0F + expf(-raw)); }

ONEPASS_INLINE float softplus(float raw) { return at_least(raw, 0.0F) + log1pf(expf(-fabsf(raw))); }

ONEPASS_INLINE float arm_exponent(float raw) { return 0.3F + softplus(raw); }

ONEPASS_INLINE float gamma_exponent(float raw) { return 0.1F + softplus(raw); }

// Beyond this an arm spans under 1e-13, and soon has no float32 reciprocal.
inline constexpr float kMaxRawCentre = 30;

ONEPASS_INLINE ChannelConstants channel_constants(const Tables<const float>& tables, int64_t camera,
                                                  int channel) {
  const float* vignetting = tables.vignetting + (camera * 3 + channel) * kVignettingValues;
  const float* crf = tables.crf + (camera * 3 + channel) * kCrfValues;
  const float toe = arm_exponent(crf[0]);
  const float shoulder = arm_exponent(crf[1]);
  const float raw_centre = at_most(at_least(crf[3], -kMaxRawCentre), kMaxRawCentre);
  // Neither span is taken as 1 minus the other, which would cancel.
  const float toe_span = sigmoid(raw_centre);
  const float shoulder_span = sigmoid(-raw_centre);
  const float total = shoulder * toe_span + toe * shoulder_span;
  const float toe_height = shoulder * toe_span / total;
  const float shoulder_height = toe * shoulder_span / total;
  const float shoulder_slope = 1.0F / shoulder_span;
  const CurveArm<float> toe_arm{1.0F / toe_span, 0, toe, log2f(toe_height), shoulder_height,
                                -shoulder_span};
  const CurveArm<float> shoulder_arm{-shoulder_slope,        shoulder_slope, shoulder,
                                     log2f(shoulder_height), -toe_height,    toe_span};
  return {{vignetting[0], vignetting[1], vignetting[2], vignetting[3], vignetting[4]},
          {{shoulder_arm, toe_arm}, toe_span, toe_height, gamma_exponent(crf[2])}};
}

// The next two each add to one parameter's gradient, so that a GPU gives each a thread.
// `sums` points at the frame's or the camera's slots, summed over every image that uses it.
inline constexpr int kFrameParameters = 1 + kColorValues;
inline constexpr int kCameraParameters = 3 * (kVignettingValues + kCrfValues);

ONEPASS_INLINE void add_frame_gradient(const Tables<const float>& tables, int64_t frame,
                                       const float* sums, int parameter,
                                       const Tables<float>& gradients) {
  if (parameter == kColorValues) {
    gradients.exposure[frame] += kLn2 * sums[slot::kLogGain];
    return;
  }
  std::array<Dual, kColorValues> pairs;
  ONEPASS_UNROLL
  for (int value = 0; value < kColorValues; ++value) {
    pairs[value] = {tables.color[frame * kColorValues + value], value == parameter ? 1.0F : 0.0F};
  }
  const Rgb<Rgb<Dual>> mix = colour_mix(pairs);
  float gradient = 0;
  ONEPASS_UNROLL
  for (int entry = 0; entry < 9; ++entry) {
    gradient += sums[slot::kMix + entry] * mix[entry / 3][entry % 3].slope;
  }
  gradients.color[frame * kColorValues + parameter] += gradient;
}

ONEPASS_INLINE void add_camera_gradient(const Tables<const float>& tables, int64_t camera,
                                        const float* sums, int parameter,
                                        const Tables<float>& gradients) {
  const int64_t channel = parameter % 3;
  const int value = parameter / 3;
  const int64_t row = camera * 3 + channel;
  sums += channel * slot::kChannelCount;
  if (value < kVignettingValues) {
    const float factor = value <= slot::kCentreY ? -2.0F : 1.0F;
    gradients.vignetting[row * kVignettingValues + value] += factor * sums[value];
    return;
  }
  // The toe's height has the logit: raw centre + ln(shoulder exponent) - ln(toe exponent).
  const int64_t position = row * kCrfValues + value - kVignettingValues;
  const float raw = tables.crf[position];
  const float by_height = sums[slot::kHeightLogit];
  if (value == slot::kToe || value == slot::kShoulder) {
    const float through_height = (value == slot::kToe ? -by_height : by_height) / arm_exponent(raw);
    gradients.crf[position] += sigmoid(raw) * (kLn2 * sums[value] + through_height);
  } else if (value == slot::kGamma) {
    gradients.crf[position] += sigmoid(raw) * kLn2 * sums[value];
  } else {
    gradients.crf[position] +=
        fabsf(raw) > kMaxRawCentre ? 0.0F : by_height + sums[slot::kSpanLogit];
  }
}

}  // namespace onepass::isp
