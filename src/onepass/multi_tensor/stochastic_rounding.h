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

ONEPASS_INLINE uint32_t key_of(uint64_t seed) {
  return scramble(scramble(static_cast<uint32_t>(seed >> 32)) + static_cast<uint32_t>(seed));
}

class RoundingNoise {
 public:
  ONEPASS_INLINE RoundingNoise(uint64_t seed, float steps)
      : key_(scramble(key_of(seed) + static_cast<uint32_t>(steps))) {}

  // The parameter's old value tells tensors apart. Their places in a list could too, but ranks that
  // share a weight need not have the same list.
  template <typename Bits, typename V>
  ONEPASS_INLINE Bits operator()(const Bits& position, const V& old_parameter) const {
    return scramble(position * 0x9E3779B9U + key_ + std::bit_cast<Bits>(old_parameter));
  }

 private:
  uint32_t key_;
};

// Noise for coarse formats. An element's starts anywhere, and at each step goes round by an
// irrational fraction of its range. That covers the range evenly, so a value that shrinks by a
// hundredth of its last place each step drops about every hundredth step, and not in clumps.
class Dither {
 public:
  // This many adjacent elements share one hash.
  static constexpr uint32_t kRun = 8;
  // The fractions, times 2^32: those of the golden, silver and bronze ratios.
  enum Stream : uint32_t {
    kPositiveMoment = 0x9E3779B9U,
    kSignedMoment = 0x6A09E667U,
    kWeight = 0x4D82B447U,
  };

  ONEPASS_INLINE Dither(uint64_t seed, float steps)
      : key_(key_of(seed)), steps_(static_cast<uint32_t>(steps)) {}

  template <typename Bits>
  [[nodiscard]] ONEPASS_INLINE Bits phase(const Bits& run) const {
    return scramble(run + key_);
  }

  // `kBits` bits, for the element at `place` in its run.
  template <int kBits, typename Bits>
  [[nodiscard]] ONEPASS_INLINE Bits noise(Stream stream, const Bits& phase,
                                          const Bits& place) const {
    const uint32_t fraction = stream;
    return ((phase + steps_ * fraction) >> (32 - kBits)) ^ ((place * fraction) >> (32 - kBits));
  }

 private:
  uint32_t key_, steps_;
};

template <typename Bits>
using SignedBits = std::conditional_t<std::is_integral_v<Bits>, int32_t, decltype(Bits{} < 1U)>;

// The bits of `value`, to which up to 16 bits of noise may be added. It comes from arithmetic on
// bfloat16 values, so a NaN is a GPU's own, 0x7FFFFFFF, or has no low bits.
template <typename Bits, typename V>
ONEPASS_INLINE Bits with_room_to_round(const V& value) {
  // The addition would carry the GPU's NaN into the sign. One minimum prevents that, where a test
  // for NaN takes three instructions and lifts the kernel off the memory's floor.
  constexpr int32_t kLastNaN = 0x7FFF0000;
  const auto bits = std::bit_cast<SignedBits<Bits>>(value);
  return std::bit_cast<Bits>(bits < kLastNaN ? bits : kLastNaN);
}

// Uses the low 16 bits of `noise`. The result is exact in bfloat16.
template <typename Bits, typename V>
ONEPASS_INLINE V round_at_random(const V& value, const Bits& noise) {
  return std::bit_cast<V>((with_room_to_round<Bits>(value) + (noise & 0xFFFFU)) & 0xFFFF0000U);
}

}  // namespace onepass::multi_tensor
