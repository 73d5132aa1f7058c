// Keeps one bad pixel from ruining the tables' gradients, which are sums over all pixels.
//
// Backward is bound by arithmetic, so it tests no pixel on its first pass. Where that pass's sums
// are not finite, a second one finds them again, with each bad pixel replaced by one that adds
// nothing. The image keeps the first pass's gradient, except that a bad pixel which the loss does
// not depend on gets 0 in place of 0 * NaN.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "onepass/core/dtype.h"
#include "onepass/isp/pixel_math.h"

namespace onepass::isp {

ONEPASS_INLINE bool are_finite(const GradientSums<float>& sums) {
  float zero_or_nan = 0;
  ONEPASS_UNROLL
  for (const float sum : sums) {
    zero_or_nan += sum * 0.0F;
  }
  return is_finite(zero_or_nan);
}

// `T` is the type in which the image and its upstream gradient are stored.
template <typename T>
ONEPASS_INLINE bool is_bad_pixel(const Rgb<float>& pixel, const Rgb<float>& upstream,
                                 const Position<float>& position) {
  // Beyond these, a product on the way could overflow.
  constexpr float kLargestValue = 1e30F;
  constexpr float kFarthest = 1e4F;  // in sensor widths
  // A GradScaler finds its scale by letting float16 gradients overflow, and has to see that.
  constexpr float kLargestUpstream = std::is_same_v<T, Float16> ? kInfinity : kLargestValue;
  bool is_good = fabsf(position[0]) <= kFarthest && fabsf(position[1]) <= kFarthest;
  ONEPASS_UNROLL
  for (int c = 0; c < 3; ++c) {
    is_good = is_good && fabsf(pixel[c]) <= kLargestValue && fabsf(upstream[c]) <= kLargestUpstream;
  }
  return !is_good;
}

// For a bad pixel, counted from the first of the batch. `grad_rgb` is contiguous or null.
template <typename T>
ONEPASS_INLINE void clear_gradient_if_unused(const ApplyInputs& inputs, int64_t pixel,
                                             const Rgb<float>& upstream, void* grad_rgb) {
  if (grad_rgb != nullptr && upstream[0] == 0 && upstream[1] == 0 && upstream[2] == 0) {
    T* own = static_cast<T*>(grad_rgb) + pixel * inputs.channels();
    own[0] = own[1] = own[2] = T{};
  }
}

}  // namespace onepass::isp
