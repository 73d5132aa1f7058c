// Moments in one byte, and the byte that extends a bfloat16 weight. Checkpoints hold these formats:
// docs/optimizer-state.md defines them, and onepass/optim/_formats.py converts to and from them.
//
// A moment's code is a small float with three bits after the point. Its block's scale is a power of
// two, so a new scale moves the range without rounding any value again.
//
// `V` is float on a GPU and Lanes on a CPU, and `Bits` is as many uint32_t. A byte travels in the
// top of its word: with zeros below it on the way in, and anything on the way out.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "onepass/core/scalar_math.h"
#include "onepass/multi_tensor/stochastic_rounding.h"

namespace onepass::multi_tensor {

// A block's magnitudes are below this, 2^127, so that none rounds up to infinity.
inline constexpr uint32_t kTooLargeForCodes = 0x7F000000U;

template <typename Bits>
ONEPASS_INLINE Bits larger(const Bits& first, const Bits& second) {
  return first < second ? second : first;
}

template <typename Bits>
ONEPASS_INLINE Bits shifted_with_sign(const Bits& bits, int places) {
  return std::bit_cast<Bits>(std::bit_cast<SignedBits<Bits>>(bits) >> places);
}

// The least scale at which `magnitude`, rounded up, has no higher exponent than a code can.
ONEPASS_INLINE uint32_t scale_to_hold(uint32_t magnitude, uint32_t top_exponent) {
  return larger((magnitude + 0xFFFFFU) >> 23, top_exponent) - top_exponent;
}

// A sign and four bits of exponent. What is far below the block's largest fades to zero.
class SignedCodes {
 public:
  static constexpr uint32_t kTopExponent = 15;

  ONEPASS_INLINE explicit SignedCodes(uint32_t scale)
      : first_half_(scale / 2), second_half_(scale - scale / 2) {}

  template <typename V, typename Bits>
  [[nodiscard]] ONEPASS_INLINE V decode(const Bits& code) const {
    return std::bit_cast<V>(shifted_with_sign(code, 4) & 0x87F00000U) * power(127 + first_half_) *
           power(127 + second_half_);
  }

  // `noise` has 24 bits.
  template <typename V, typename Bits>
  [[nodiscard]] ONEPASS_INLINE Bits encode(const V& value, const Bits& noise) const {
    const auto bits =
        std::bit_cast<Bits>(value * power(127 - first_half_) * power(127 - second_half_));
    return (bits * 16U + noise) | (bits & 0x80000000U);
  }

 private:
  ONEPASS_INLINE static float power(uint32_t exponent) {
    return std::bit_cast<float>(exponent << 23);
  }

  // 2^scale can be too large for a float.
  uint32_t first_half_, second_half_;
};

// Five bits of exponent. What is far below the block's largest is raised to the lowest code, and
// never becomes zero: a rule divides by these, so an error upwards only shortens a step.
class PositiveCodes {
 public:
  static constexpr uint32_t kTopExponent = 31;

  ONEPASS_INLINE explicit PositiveCodes(uint32_t scale) : lowest_(scale << 23) {}

  template <typename V, typename Bits>
  [[nodiscard]] ONEPASS_INLINE V decode(const Bits& code) const {
    return std::bit_cast<V>((code >> 4) + lowest_);
  }

  // `noise` has 24 bits.
  template <typename V, typename Bits>
  [[nodiscard]] ONEPASS_INLINE Bits encode(const V& value, const Bits& noise) const {
    return (larger(std::bit_cast<Bits>(value), Bits{} + lowest_) - lowest_) * 16U + noise;
  }

 private:
  uint32_t lowest_;
};

// The 24-bit weight: the bfloat16 one, moved by a signed count of 256ths of its last place.
template <typename V, typename Bits>
ONEPASS_INLINE V with_low_byte(const V& weight, const Bits& low_byte) {
  // Someone may have set the weight to zero, and below zero's bits lie those of a NaN.
  return select(weight == 0.0F, weight,
                std::bit_cast<V>(std::bit_cast<Bits>(weight) + shifted_with_sign(low_byte, 16)));
}

// Rounds `weight` to 24 bits with 8 bits of `noise`. Leaves in it the nearest bfloat16 to that, and
// returns the low byte.
template <typename V, typename Bits>
ONEPASS_INLINE Bits split_off_low_byte(V& weight, const Bits& noise) {
  const Bits bits = with_room_to_round<Bits>(weight) + noise;
  weight = std::bit_cast<V>((bits + 0x8000U) & 0xFFFF0000U);
  return bits << 16;
}

}  // namespace onepass::multi_tensor
