// The float side of the vocabulary that kernel math is written in. lanes.h gives the same
// functions for SIMD registers, so one formula serves a GPU thread and a CPU vector.
#pragma once

#include <cmath>
#include <limits>
#include <numbers>

#include "onepass/core/macros.h"

namespace onepass {

inline constexpr float kLn2 = std::numbers::ln2_v<float>;
inline constexpr float kLog2E = std::numbers::log2e_v<float>;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kSmallestNormal = std::numeric_limits<float>::min();
inline constexpr float kLargestFinite = std::numeric_limits<float>::max();

ONEPASS_INLINE float select(bool condition, float chosen, float otherwise) {
  return condition ? chosen : otherwise;
}

// Unlike fmaxf and fminf, these two keep a NaN `value`.
ONEPASS_INLINE float at_least(float value, float bound) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
  return value;
#else
  return value < bound ? bound : value;
#endif
}

ONEPASS_INLINE float at_most(float value, float bound) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
  return value;
#else
  return value > bound ? bound : value;
#endif
}

// The next four are good to about two units in the last place and may flush subnormals to zero.

// For powers up to 127, and NaN.
ONEPASS_INLINE float fast_exp2(float value) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return exp2f(value);
#endif
}

// For positive normal numbers and NaN.
ONEPASS_INLINE float fast_log2(float value) {
#ifdef __CUDA_ARCH__
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return log2f(value);
#endif
}

ONEPASS_INLINE float fast_reciprocal(float value) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return 1.0F / value;
#endif
}

// This one keeps subnormals. Unlike a GPU's exact root, it has no slow path for them and for 0.
ONEPASS_INLINE float fast_square_root(float value) {
#ifdef __CUDA_ARCH__
  asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return sqrtf(value);
#endif
}

template <typename V>
ONEPASS_INLINE V clamp_to_unit(V value) {
  return at_most(at_least(value, 0.0F), 1.0F);
}

ONEPASS_INLINE bool is_finite(float value) { return fabsf(value) <= kLargestFinite; }

}  // namespace onepass
