// SSIM for one window, and the gradient for one sample. `V` is float on a GPU and Lanes on a CPU.
//
// Both are written in the sum and the difference of the two images. That takes four blurred maps
// where the usual form takes five, and gives 1 - SSIM without cancellation as the images converge.
#pragma once

#include <array>
#include <cstdint>

#include "onepass/core/dtype.h"
#include "onepass/core/scalar_math.h"
#include "onepass/isp/photometric.h"

namespace onepass::isp {

// A Gaussian of sigma 1.5, normalised over the window's side.
ONEPASS_INLINE constexpr float window_weight(int tap) {
  constexpr std::array<float, kWindowReach + 1> kWeights{
      0.00102838012F, 0.00759875821F, 0.0360007733F, 0.109360687F, 0.213005543F, 0.266011715F};
  return kWeights[tap <= kWindowReach ? tap : 2 * kWindowReach - tap];
}

template <typename T>
ONEPASS_INLINE float sample_value(T sample) {
  return to_float(sample);
}

// The float nearest to sample / 255.
ONEPASS_INLINE float sample_value(uint8_t sample) {
  const auto value = static_cast<float>(sample);
#ifdef __CUDA_ARCH__
  return fmaf(value, 0x1.010102p-8F, value * -0x1.fdfdfep-33F);
#else
  return value / 255;
#endif
}

template <typename V>
struct SamplePair {
  // Less 1, which centres it: its variance then loses a quarter as much to rounding.
  V sum;
  V difference;

  ONEPASS_INLINE static SamplePair of(const V& pred, const V& target) {
    return {pred + (target - 1.0F), pred - target};
  }
};

// Both images have this value where a mask leaves a pixel out. Its pair is then (0, 0), which adds
// nothing to any window.
inline constexpr float kLeftOut = 0.5F;

// What the window averages: the sum, the difference, and their squares.
template <typename V>
using Moments = std::array<V, 4>;

template <typename V>
ONEPASS_INLINE Moments<V> moments_of(const SamplePair<V>& pair) {
  return {pair.sum, pair.difference, pair.sum * pair.sum, pair.difference * pair.difference};
}

// A window pulls on each of its samples, by its weight there times
// [0] + [1] * sum + [2] * difference. Blurring these adds up all the windows' pulls.
template <typename V>
using Pull = std::array<V, 3>;

template <typename V>
struct Window {
  V dissimilarity;  // 1 - SSIM
  Pull<V> pull;     // `scale` times half of that value's gradient

  ONEPASS_INLINE Window(const Moments<V>& means, const V& scale) {
    constexpr float kTwiceC1 = 2 * 0.01F * 0.01F;
    constexpr float kTwiceC2 = 2 * 0.03F * 0.03F;
    const auto& [centred, bias, sum_squares, difference_squares] = means;
    const V level = centred + 1.0F;
    const V bias2 = bias * bias;
    const V error_variance = difference_squares - bias2;
    // Rounding can take the variances of very bright flat areas below zero.
    const V variance = at_least(sum_squares - centred * centred + error_variance, 0.0F);
    const V per_light = fast_reciprocal(level * level + (bias2 + kTwiceC1));
    const V per_contrast = fast_reciprocal(variance + kTwiceC2);
    // SSIM is (1 - light_error) * (1 - contrast_error).
    const V light_error = 2.0F * (bias2 * per_light);
    const V contrast_error = 2.0F * (error_variance * per_contrast);
    dissimilarity = light_error + contrast_error - light_error * contrast_error;

    const V by_contrast = (scale - scale * light_error) * per_contrast;
    const V by_light = (scale - scale * contrast_error) * per_light;
    pull[1] = -by_contrast * contrast_error;
    pull[2] = 2.0F * by_contrast + pull[1];
    pull[0] = by_light * (2.0F * bias - light_error * (bias + level)) - pull[1] * centred -
              pull[2] * bias;
  }
};

// What one sample or one window counts for in a mean over `pixels` of three channels.
ONEPASS_INLINE float share_of(int64_t pixels) {
  return pixels > 0 ? 1.0F / (3.0F * static_cast<float>(pixels)) : 0.0F;
}

template <typename V>
ONEPASS_INLINE V sample_gradient(const SamplePair<V>& pair, const Pull<V>& pull, float l1_scale) {
  const V by_l1 = select(pair.difference < 0.0F, V(-l1_scale),
                         select(V(0.0F) < pair.difference, V(l1_scale), V(0.0F)));
  // L1's part is added last: SSIM's terms are larger than their sum.
  return (pull[0] + pull[1] * pair.sum + pull[2] * pair.difference) + by_l1;
}

// One tile's part of the two means.
struct LossShare {
  float l1, dissimilarity;
};

}  // namespace onepass::isp
