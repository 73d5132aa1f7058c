// Rounding float32 to bfloat16 up or down at random, so that the mean is exact.
//
// The noise is a hash, with no generator to save or to keep in step between replicas. `Bits` is
// uint32_t on a GPU and a register of them on a CPU, and both round the same values alike.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "onepass/core/macros.h"

namespace onepass::multi_tensor {

// MurmurHash3's finaliser.
template <typename Bits>
ONEPASS_INLINE Bits scramble(Bits bits) {
  bits = (bits ^ (bits >> 16)) * 0x85EBCA6BU;
  bits = (bits ^ (bits >> 13)) * 0xC2B2AE35U;
  return bits ^ (bits >> 16);
}

class RoundingNoise {
 public:
  ONEPASS_INLINE RoundingNoise(uint64_t seed, float steps)
      : key_(scramble(
            scramble(scramble(static_cast<uint32_t>(seed >> 32)) + static_cast<uint32_t>(seed)) +
            static_cast<uint32_t>(steps))) {}

  // The parameter's old value tells tensors apart. Their places in a list could too, but ranks that
  // share a weight need not have the same list.
  template <typename Bits, typename V>
  ONEPASS_INLINE Bits operator()(const Bits& position, const V& old_parameter) const {
    return scramble(position * 0x9E3779B9U + key_ + std::bit_cast<Bits>(old_parameter));
  }

 private:
  uint32_t key_;
};

// Uses the low 16 bits of `noise`. The result is exact in bfloat16. `value` comes from arithmetic
// on bfloat16 values, so a NaN is a GPU's own, 0x7FFFFFFF, or has no low bits.
template <typename Bits, typename V>
ONEPASS_INLINE V round_at_random(const V& value, const Bits& noise) {
  using Signed = std::conditional_t<std::is_integral_v<Bits>, int32_t, decltype(noise < 1U)>;
  // The addition would carry the GPU's NaN into the sign. One minimum prevents that, where a test
  // for NaN takes three instructions and lifts the kernel off the memory's floor.
  constexpr int32_t kLastNaN = 0x7FFF0000;
  const auto bits = std::bit_cast<Signed>(value);
  const auto bounded = std::bit_cast<Bits>(bits < kLastNaN ? bits : kLastNaN);
  return std::bit_cast<V>((bounded + (noise & 0xFFFFU)) & 0xFFFF0000U);
}

}  // namespace onepass::multi_tensor
