// The math that both devices share: what each tensor is multiplied by, and how norms are finished.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "onepass/core/scalar_math.h"
#include "onepass/multi_tensor/kernels.h"

namespace onepass::multi_tensor {

struct ScaleRule {
  Factor factor;

  ONEPASS_INLINE float operator()(int64_t /*tensor*/) const { return factor.value(); }
};

// The gradient of a norm is x / norm, and 0 at 0, as in torch.
struct NormGradientRule {
  Norms<const float> norms;
  Norms<const float> grad_norms;

  ONEPASS_INLINE float operator()(int64_t tensor) const {
    const auto share = [](float grad, float norm) { return norm == 0 ? 0.0F : grad / norm; };
    return share(*grad_norms.total, *norms.total) +
           share(grad_norms.per_tensor[tensor], norms.per_tensor[tensor]);
  }
};

// Whether a float of this magnitude, or NaN, is still finite once stored as a T.
template <typename T>
ONEPASS_INLINE bool stays_finite(float magnitude) {
  if constexpr (std::is_same_v<T, Float16>) {
    return magnitude < 65520.0F;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return magnitude < 0x1.FFp127F;
  } else {
    return magnitude < kInfinity;
  }
}

// Clipping mostly multiplies by 1, and then a list need not be read.
template <int kLists>
ONEPASS_INLINE bool changes_nothing(float factor, Flag non_finite) {
  return kLists == 1 && factor == 1 && non_finite.data == nullptr;
}

// Adding two gives the larger, so the code that sums serves it too. As integers, magnitudes keep
// their order and NaN is above infinity.
struct LargestMagnitude {
  uint32_t bits;

  ONEPASS_INLINE static LargestMagnitude of(float value) {
    return {std::bit_cast<uint32_t>(value) & 0x7FFFFFFFU};
  }
  [[nodiscard]] ONEPASS_INLINE float value() const { return std::bit_cast<float>(bits); }
  ONEPASS_INLINE LargestMagnitude operator+(LargestMagnitude other) const {
    return {bits < other.bits ? other.bits : bits};
  }
};

// The slow way, for a chunk whose float32 sum was not finite: the cause may be only a large value.
ONEPASS_INLINE double wide_sum_of_squares(const FlatView<void>& chunk, int first, int step) {
  double sum = 0;
  ONEPASS_NO_UNROLL
  for (int64_t index = first; index < chunk.size; index += step) {
    const double value = chunk.value_at(index);
    sum += value * value;
  }
  return sum;
}

ONEPASS_INLINE float norm_from(double sum_of_squares) {
  return static_cast<float>(sqrt(sum_of_squares));
}

ONEPASS_INLINE void finish_total(double sum_of_squares, float* total, Flag non_finite) {
  *total = norm_from(sum_of_squares);
  if (!is_finite(*total)) {
    non_finite.raise();
  }
}

}  // namespace onepass::multi_tensor
