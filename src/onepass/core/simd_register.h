// One SIMD register, and the few steps that plain vector expressions do not compile well.
//
// Only *_simd.cpp files include this, through lanes.h. The build compiles each of them once per
// instruction set, with ONEPASS_ISA naming it.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "onepass/core/cpu_isa.h"
#include "onepass/core/dtype.h"
#include "onepass/core/macros.h"
#include "onepass/core/scalar_math.h"

namespace onepass::inline ONEPASS_ISA {

inline constexpr CpuIsa kThisIsa = CpuIsa::ONEPASS_ISA;

namespace simd {

inline constexpr int kWidth = 4 << static_cast<int>(kThisIsa);

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Ints = int32_t __attribute__((vector_size(4 * kWidth)));
using Bits = uint32_t __attribute__((vector_size(4 * kWidth)));
using HalfBits = uint16_t __attribute__((vector_size(2 * kWidth)));

// 0, 1, 2, ...
ONEPASS_INLINE Floats numbers() {
  Floats numbers{};
  ONEPASS_UNROLL
  for (int lane = 0; lane < kWidth; ++lane) {
    numbers[lane] = static_cast<float>(lane);
  }
  return numbers;
}

// Both keep a NaN `value` and drop a NaN `bound`. None of NEON's minima and maxima does both, so it
// compares and selects.
ONEPASS_INLINE Floats at_least(Floats value, Floats bound) {
#ifdef __AVX512F__
  return _mm512_max_ps(bound, value);
#elif defined(__AVX2__)
  return _mm256_max_ps(bound, value);
#else
  return value < bound ? bound : value;
#endif
}

ONEPASS_INLINE Floats at_most(Floats value, Floats bound) {
#ifdef __AVX512F__
  return _mm512_min_ps(bound, value);
#elif defined(__AVX2__)
  return _mm256_min_ps(bound, value);
#else
  return value > bound ? bound : value;
#endif
}

ONEPASS_INLINE Floats square_root(Floats value) {
#ifdef __AVX512F__
  return _mm512_sqrt_ps(value);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(value);
#elif defined(__aarch64__)
  return vsqrtq_f32(value);
#else
  for (int lane = 0; lane < kWidth; ++lane) {
    value[lane] = sqrtf(value[lane]);
  }
  return value;
#endif
}

// `magnitude` must not be negative. A NaN in either stays: as an integer it is above infinity.
ONEPASS_INLINE Floats larger_magnitude(Floats magnitude, Floats value) {
  const auto known = std::bit_cast<Ints>(magnitude);
  const Ints next = std::bit_cast<Ints>(value) & 0x7FFFFFFF;
  return std::bit_cast<Floats>(known < next ? next : known);
}

template <typename Register>
ONEPASS_INLINE Register load_unaligned(const void* source) {
  Register result;
  std::memcpy(&result, source, sizeof result);
  return result;
}

ONEPASS_INLINE Floats load(const float* source) { return load_unaligned<Floats>(source); }

ONEPASS_INLINE Floats load(const BFloat16* source) {
#ifdef __AVX512F__
  const auto bits = std::bit_cast<Bits>(_mm512_cvtepu16_epi32(load_unaligned<__m256i>(source)));
#elif defined(__AVX2__)
  const auto bits = std::bit_cast<Bits>(_mm256_cvtepu16_epi32(load_unaligned<__m128i>(source)));
#elif defined(__aarch64__)
  const Bits bits = vmovl_u16(load_unaligned<uint16x4_t>(source));
#else
  const auto bits = __builtin_convertvector(load_unaligned<HalfBits>(source), Bits);
#endif
  return std::bit_cast<Floats>(bits << 16);
}

ONEPASS_INLINE Floats load(const Float16* source) {
#ifdef __AVX512F__
  return _mm512_cvtph_ps(load_unaligned<__m256i>(source));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load_unaligned<__m128i>(source));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load_unaligned<float16x4_t>(source));
#else
  Floats values{};
  for (int lane = 0; lane < kWidth; ++lane) {
    values[lane] = to_float(source[lane]);
  }
  return values;
#endif
}

ONEPASS_INLINE void store(float* target, Floats values) {
  std::memcpy(target, &values, sizeof values);
}

ONEPASS_INLINE void store(BFloat16* target, Floats values) {
  const auto bits = std::bit_cast<Bits>(values);
  const Bits rounded = (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
  const auto halves = __builtin_convertvector(values <= kInfinity ? rounded : 0x7FC0U, HalfBits);
  std::memcpy(target, &halves, sizeof halves);
}

ONEPASS_INLINE void store(Float16* target, Floats values) {
#ifdef __AVX512F__
  const __m256i halves = _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  const __m128i halves = _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  const float16x4_t halves = vcvt_f16_f32(values);
#else
  std::array<Float16, kWidth> halves{};
  for (int lane = 0; lane < kWidth; ++lane) {
    halves[lane] = from_float<Float16>(values[lane]);
  }
#endif
  std::memcpy(target, &halves, sizeof halves);
}

}  // namespace simd
}  // namespace onepass::inline ONEPASS_ISA
