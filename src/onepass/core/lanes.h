// One SIMD register of floats, with the vocabulary of scalar_math.h.
//
// Only *_simd.cpp files include this. The build compiles each of them once per instruction set,
// with ONEPASS_ISA naming it.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "onepass/core/cpu_isa.h"
#include "onepass/core/dtype.h"
#include "onepass/core/macros.h"
#include "onepass/core/scalar_math.h"

namespace onepass {
inline namespace ONEPASS_ISA {

inline constexpr CpuIsa kThisIsa = CpuIsa::ONEPASS_ISA;
inline constexpr int kLanes = kThisIsa == CpuIsa::kAvx512 ? 16 : kThisIsa == CpuIsa::kAvx2 ? 8 : 4;

using FloatRegister = float __attribute__((vector_size(4 * kLanes)));
using IntRegister = int32_t __attribute__((vector_size(4 * kLanes)));
using BitsRegister = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfBitsRegister = uint16_t __attribute__((vector_size(2 * kLanes)));

struct LaneMask {
  IntRegister bits;
};

struct Lanes {
  FloatRegister raw;

  Lanes() = default;
  // Implicit, so that formulas mix registers and constants. Subtracting 0 keeps the sign of -0.
  ONEPASS_INLINE Lanes(float value) : raw(value - FloatRegister{}) {}
  ONEPASS_INLINE Lanes(FloatRegister value) : raw(value) {}

  ONEPASS_INLINE Lanes& operator+=(Lanes other) { return *this = raw + other.raw; }
  ONEPASS_INLINE friend Lanes operator-(Lanes a) { return -a.raw; }
  ONEPASS_INLINE friend Lanes operator+(Lanes a, Lanes b) { return a.raw + b.raw; }
  ONEPASS_INLINE friend Lanes operator-(Lanes a, Lanes b) { return a.raw - b.raw; }
  ONEPASS_INLINE friend Lanes operator*(Lanes a, Lanes b) { return a.raw * b.raw; }
  ONEPASS_INLINE friend Lanes operator/(Lanes a, Lanes b) { return a.raw / b.raw; }
  ONEPASS_INLINE friend LaneMask operator<(Lanes a, Lanes b) { return {a.raw < b.raw}; }
  ONEPASS_INLINE friend LaneMask operator<=(Lanes a, Lanes b) { return {a.raw <= b.raw}; }
  ONEPASS_INLINE friend LaneMask operator==(Lanes a, Lanes b) { return {a.raw == b.raw}; }
};

ONEPASS_INLINE Lanes select(LaneMask condition, Lanes chosen, Lanes otherwise) {
  return condition.bits ? chosen.raw : otherwise.raw;
}

ONEPASS_INLINE Lanes at_least(Lanes value, Lanes bound) {
#ifdef __AVX512F__
  return _mm512_max_ps(bound.raw, value.raw);
#elif defined(__F16C__)
  return _mm256_max_ps(bound.raw, value.raw);
#else
  return select(value < bound, bound, value);
#endif
}

ONEPASS_INLINE Lanes at_most(Lanes value, Lanes bound) {
#ifdef __AVX512F__
  return _mm512_min_ps(bound.raw, value.raw);
#elif defined(__F16C__)
  return _mm256_min_ps(bound.raw, value.raw);
#else
  return select(bound < value, bound, value);
#endif
}

// `magnitude` must not be negative. As integers, NaNs sort above infinity, so one in either stays.
ONEPASS_INLINE Lanes larger_magnitude(Lanes magnitude, Lanes value) {
  const auto known = std::bit_cast<IntRegister>(magnitude.raw);
  const IntRegister next = std::bit_cast<IntRegister>(value.raw) & 0x7FFFFFFF;
  return std::bit_cast<FloatRegister>(known < next ? next : known);
}

ONEPASS_INLINE Lanes fast_reciprocal(Lanes value) { return 1.0F / value; }

// Exactly 0 from -127 down; it stops growing at 2^127.
ONEPASS_INLINE Lanes fast_exp2(Lanes value) {
  // Adding this rounds to a whole number and leaves that number, biased, in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Lanes clamped = at_most(at_least(value, -127.0F), 127.0F);
  const Lanes shifted = clamped + kRounder;
  const Lanes x = clamped - (shifted - kRounder);
  // The minimax polynomial for 2^x on [-1/2, 1/2] that is 1 at 0.
  const Lanes fraction =
      1.0F + x * (0.693146978F + x * (0.240222421F + x * (0.0555073374F + x * (0.00967151266F + x * 0.00132647269F))));
  return fraction * std::bit_cast<FloatRegister>(std::bit_cast<BitsRegister>(shifted.raw) << 23);
}

ONEPASS_INLINE Lanes fast_log2(Lanes value) {
  constexpr uint32_t kSqrtHalfBits = 0x3F3504F3;
  const auto bits = std::bit_cast<BitsRegister>(value.raw);
  const IntRegister exponent = std::bit_cast<IntRegister>(bits - kSqrtHalfBits) >> 23;
  const Lanes mantissa =
      std::bit_cast<FloatRegister>(bits - (std::bit_cast<BitsRegister>(exponent) << 23));
  // ln m = 2 atanh(s), and |s| < 0.172, so four terms of the series are enough.
  const Lanes s = (mantissa - 1.0F) / (mantissa + 1.0F);
  const Lanes s2 = s * s;
  constexpr float kScale = 2 * kLog2E;
  const Lanes series = kScale + s2 * (kScale / 3 + s2 * (kScale / 5 + s2 * (kScale / 7)));
  // Taking the bits apart loses a NaN; the product with 0 brings it back.
  return s * series + (value * 0.0F + __builtin_convertvector(exponent, FloatRegister));
}

// 0, 1, 2, ...
ONEPASS_INLINE Lanes lane_numbers() {
  FloatRegister numbers{};
  ONEPASS_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    numbers[lane] = static_cast<float>(lane);
  }
  return numbers;
}

ONEPASS_INLINE float sum_of_lanes(Lanes value) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    sum += value.raw[lane];
  }
  return sum;
}

ONEPASS_INLINE float max_of_lanes(Lanes value) {
  float largest = value.raw[0];
  for (int lane = 1; lane < kLanes; ++lane) {
    largest = onepass::at_least(largest, value.raw[lane]);
  }
  return largest;
}

template <typename Register>
ONEPASS_INLINE Register load_unaligned(const void* source) {
  Register result;
  std::memcpy(&result, source, sizeof result);
  return result;
}

ONEPASS_INLINE Lanes load(const float* source) { return load_unaligned<FloatRegister>(source); }

ONEPASS_INLINE Lanes load(const BFloat16* source) {
#ifdef __AVX512F__
  const auto bits =
      std::bit_cast<BitsRegister>(_mm512_cvtepu16_epi32(load_unaligned<__m256i>(source)));
#elif defined(__F16C__)
  const auto bits =
      std::bit_cast<BitsRegister>(_mm256_cvtepu16_epi32(load_unaligned<__m128i>(source)));
#else
  const auto bits = __builtin_convertvector(load_unaligned<HalfBitsRegister>(source), BitsRegister);
#endif
  return std::bit_cast<FloatRegister>(bits << 16);
}

ONEPASS_INLINE Lanes load(const Float16* source) {
#ifdef __AVX512F__
  return _mm512_cvtph_ps(load_unaligned<__m256i>(source));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(load_unaligned<__m128i>(source));
#else
  FloatRegister values{};
  for (int lane = 0; lane < kLanes; ++lane) {
    values[lane] = to_float(source[lane]);
  }
  return values;
#endif
}

ONEPASS_INLINE void store(float* target, Lanes values) {
  std::memcpy(target, &values.raw, sizeof values.raw);
}

ONEPASS_INLINE void store(BFloat16* target, Lanes values) {
  const auto bits = std::bit_cast<BitsRegister>(values.raw);
  const BitsRegister rounded = (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
  const LaneMask is_number = values <= kInfinity;
  const auto halves = __builtin_convertvector(is_number.bits ? rounded : 0x7FC0U, HalfBitsRegister);
  std::memcpy(target, &halves, sizeof halves);
}

ONEPASS_INLINE void store(Float16* target, Lanes values) {
#ifdef __AVX512F__
  const __m256i halves = _mm512_cvtps_ph(values.raw, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__F16C__)
  const __m128i halves = _mm256_cvtps_ph(values.raw, _MM_FROUND_TO_NEAREST_INT);
#else
  std::array<Float16, kLanes> halves{};
  for (int lane = 0; lane < kLanes; ++lane) {
    halves[lane] = from_float<Float16>(values.raw[lane]);
  }
#endif
  std::memcpy(target, &halves, sizeof halves);
}

// The first `count` lanes, at most all of them; the rest read as 0.
template <typename T>
ONEPASS_INLINE Lanes load(const T* source, int count) {
  if (count >= kLanes) {
    return load(source);
  }
  std::array<T, kLanes> padded{};
  std::memcpy(padded.data(), source, count * sizeof(T));
  return load(padded.data());
}

template <typename T>
ONEPASS_INLINE void store(T* target, Lanes values, int count) {
  if (count >= kLanes) {
    store(target, values);
    return;
  }
  std::array<T, kLanes> padded;
  store(padded.data(), values);
  std::memcpy(target, padded.data(), count * sizeof(T));
}

}  // namespace ONEPASS_ISA
}  // namespace onepass
