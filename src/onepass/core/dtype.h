// The element types that kernels store. All arithmetic is float32.
#pragma once

#include <bit>
#include <cstdint>

#include "onepass/core/macros.h"

namespace onepass {

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16 };

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

ONEPASS_INLINE constexpr int64_t size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Calls `body(T{})` with the element type that `dtype` names.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Body>
ONEPASS_INLINE decltype(auto) with_element_type(DType dtype, const Body& body) {
  if (dtype == DType::kBFloat16) {
    return body(BFloat16{});
  }
  if (dtype == DType::kFloat16) {
    return body(Float16{});
  }
  return body(float{});
}

ONEPASS_INLINE float to_float(float value) { return value; }

ONEPASS_INLINE float to_float(BFloat16 value) {
  return std::bit_cast<float>(uint32_t{value.bits} << 16);
}

ONEPASS_INLINE float to_float(Float16 value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  const uint32_t sign = (value.bits & 0x8000U) << 16;
  const uint32_t magnitude = (value.bits & 0x7FFFU) << 13;
  // A subnormal half goes by way of an integer, since the process may flush subnormal floats to 0.
  const auto tiny = std::bit_cast<uint32_t>(static_cast<float>(value.bits & 0x3FF) * 0x1p-24F);
  const uint32_t finite = magnitude < 0x00800000U ? tiny : magnitude + ((127U - 15U) << 23);
  return std::bit_cast<float>(sign | (magnitude >= 0x0F800000U ? magnitude | 0x7F800000U : finite));
#endif
}

// Rounds to nearest, ties to even. GPU kernels round in pairs instead: see cuda/pack.cuh.
template <typename T>
ONEPASS_INLINE T from_float(float value);

template <>
ONEPASS_INLINE float from_float<float>(float value) {
  return value;
}

template <>
ONEPASS_INLINE BFloat16 from_float<BFloat16>(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
  return {static_cast<uint16_t>((bits & 0x7FFFFFFFU) > 0x7F800000U ? 0x7FC0U : rounded)};
}

template <>
ONEPASS_INLINE Float16 from_float<Float16>(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFFU;
  uint32_t result = 0;
  if (magnitude >= 0x47800000U) {
    result = magnitude > 0x7F800000U ? 0x7E00U : 0x7C00U;
  } else if (magnitude < 0x38800000U) {
    // Next to 0.5, a float's last place is the smallest half, so the addition does the rounding.
    result = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000U;
  } else {
    result = (magnitude - 0x38000000U + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
  }
  return {static_cast<uint16_t>(result | ((bits >> 16) & 0x8000U))};
}

}  // namespace onepass
