// SIMD registers of floats that act as one value, with the vocabulary of scalar_math.h.
//
// A polynomial is a chain in which each step waits for the last, and a processor does not look far
// enough ahead to overlap two chains. Doing each step on several registers in turn fills the wait.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "onepass/core/macros.h"
#include "onepass/core/scalar_math.h"
#include "onepass/core/simd_register.h"

namespace onepass::inline ONEPASS_ISA {

// A function body that returns a `Type` whose register `r` is `expression`. A macro, because a
// kernel needs this inlined thousands of times and the compiler gives up on that many lambdas.
#define ONEPASS_EACH_REGISTER(Type, expression) \
  Type result;                                  \
  ONEPASS_UNROLL                                \
  for (int r = 0; r < kRegisters; ++r) {        \
    result.raw[r] = (expression);               \
  }                                             \
  return result

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a type and an operator
#define ONEPASS_LANE_OPERATOR(Type, symbol)                                    \
  ONEPASS_INLINE friend Type operator symbol(const Lanes& a, const Lanes& b) { \
    ONEPASS_EACH_REGISTER(Type, a.raw[r] symbol b.raw[r]);                     \
  }
// NOLINTEND(bugprone-macro-parentheses)

template <int kRegisters>
struct Lanes {
  static constexpr int kCount = kRegisters * simd::kWidth;

  struct Mask {
    simd::Ints raw[kRegisters];
  };

  simd::Floats raw[kRegisters];

  Lanes() = default;
  // Implicit, so that formulas mix lanes and constants. Subtracting 0 keeps the sign of -0.
  ONEPASS_INLINE Lanes(float value) {
    ONEPASS_UNROLL
    for (simd::Floats& part : raw) {
      part = value - simd::Floats{};
    }
  }

  // 0, 1, 2, ...
  ONEPASS_INLINE static Lanes numbers() {
    ONEPASS_EACH_REGISTER(Lanes, simd::numbers() + static_cast<float>(r * simd::kWidth));
  }

  template <typename T>
  ONEPASS_INLINE static Lanes load(const T* source) {
    ONEPASS_EACH_REGISTER(Lanes, simd::load(source + ptrdiff_t{r} * simd::kWidth));
  }

  template <typename T>
  ONEPASS_INLINE void store(T* target) const {
    ONEPASS_UNROLL
    for (int r = 0; r < kRegisters; ++r) {
      simd::store(target + ptrdiff_t{r} * simd::kWidth, raw[r]);
    }
  }

  // The first `count` lanes, at most all of them; the rest read as 0.
  template <typename T>
  ONEPASS_INLINE static Lanes load(const T* source, int count) {
    if (count >= kCount) {
      return load(source);
    }
    std::array<T, kCount> padded{};
    std::memcpy(padded.data(), source, count * sizeof(T));
    return load(padded.data());
  }

  template <typename T>
  ONEPASS_INLINE void store(T* target, int count) const {
    if (count >= kCount) {
      store(target);
      return;
    }
    std::array<T, kCount> padded;
    store(padded.data());
    std::memcpy(target, padded.data(), count * sizeof(T));
  }

  ONEPASS_LANE_OPERATOR(Lanes, +)
  ONEPASS_LANE_OPERATOR(Lanes, -)
  ONEPASS_LANE_OPERATOR(Lanes, *)
  ONEPASS_LANE_OPERATOR(Lanes, /)
  ONEPASS_LANE_OPERATOR(Mask, <)
  ONEPASS_LANE_OPERATOR(Mask, <=)
  ONEPASS_LANE_OPERATOR(Mask, ==)

  ONEPASS_INLINE Lanes& operator+=(const Lanes& other) { return *this = *this + other; }

  ONEPASS_INLINE friend Lanes operator-(const Lanes& a) { ONEPASS_EACH_REGISTER(Lanes, -a.raw[r]); }

  ONEPASS_INLINE friend Lanes select(const Mask& mask, const Lanes& chosen,
                                     const Lanes& otherwise) {
    ONEPASS_EACH_REGISTER(Lanes, mask.raw[r] ? chosen.raw[r] : otherwise.raw[r]);
  }

  ONEPASS_INLINE friend Lanes at_least(const Lanes& value, const Lanes& bound) {
    ONEPASS_EACH_REGISTER(Lanes, simd::at_least(value.raw[r], bound.raw[r]));
  }

  ONEPASS_INLINE friend Lanes at_most(const Lanes& value, const Lanes& bound) {
    ONEPASS_EACH_REGISTER(Lanes, simd::at_most(value.raw[r], bound.raw[r]));
  }

  ONEPASS_INLINE friend Lanes fast_reciprocal(const Lanes& value) { return 1.0F / value; }

  ONEPASS_INLINE friend Lanes fast_square_root(const Lanes& value) {
    ONEPASS_EACH_REGISTER(Lanes, simd::square_root(value.raw[r]));
  }

  // Exactly 0 from -127 down.
  ONEPASS_INLINE friend Lanes fast_exp2(const Lanes& value) {
    // Adding this rounds to a whole number and leaves that number, biased, in the low bits.
    constexpr float kRounder = 0x1.8p23F + 127;
    const Lanes clamped = at_least(value, -127.0F);
    const Lanes shifted = clamped + kRounder;
    const Lanes x = clamped - (shifted - kRounder);
    // The minimax polynomial for 2^x on [-1/2, 1/2] that is 1 at 0.
    const Lanes high_terms = 0.0555073374F + x * (0.00967151266F + x * 0.00132647269F);
    // NOLINTNEXTLINE(modernize-use-std-numbers): close to ln 2, but fitted
    const Lanes fraction = 1.0F + x * (0.693146978F + x * (0.240222421F + x * high_terms));
    ONEPASS_EACH_REGISTER(
        Lanes, fraction.raw[r] *
                   std::bit_cast<simd::Floats>(std::bit_cast<simd::Bits>(shifted.raw[r]) << 23));
  }

  ONEPASS_INLINE friend Lanes fast_log2(const Lanes& value) {
    Lanes exponent;
    Lanes mantissa;  // from the square root of 1/2 to that of 2
    ONEPASS_UNROLL
    for (int r = 0; r < kRegisters; ++r) {
      constexpr uint32_t kSqrtHalfBits = 0x3F3504F3;
      const auto bits = std::bit_cast<simd::Bits>(value.raw[r]);
      const simd::Bits excess = (bits - kSqrtHalfBits) & 0xFF800000U;
      exponent.raw[r] =
          __builtin_convertvector(std::bit_cast<simd::Ints>(excess) >> 23, simd::Floats);
      mantissa.raw[r] = std::bit_cast<simd::Floats>(bits - excess);
    }
    // ln m = 2 atanh(s), and |s| < 0.172, so a minimax fit of three terms is enough.
    const Lanes s = (mantissa - 1.0F) / (mantissa + 1.0F);
    const Lanes s2 = s * s;
    // Taking the bits apart loses a NaN; the product with 0 brings it back.
    return s * (2.88539129F + s2 * (0.96147072F + s2 * 0.59897694F)) + (value * 0.0F + exponent);
  }
};

#undef ONEPASS_LANE_OPERATOR
#undef ONEPASS_EACH_REGISTER

using NarrowLanes = Lanes<1>;
using WideLanes = Lanes<4>;

// Calls `body(V{}, offset, count)` over [0, length): with WideLanes while they are full, and then
// with NarrowLanes, of which the last may have fewer than all their lanes.
template <typename Body>
ONEPASS_INLINE void for_each_lanes(int length, const Body& body) {
  int done = 0;
  for (; length - done >= WideLanes::kCount; done += WideLanes::kCount) {
    body(WideLanes{}, done, std::integral_constant<int, WideLanes::kCount>{});
  }
  for (; done < length; done += NarrowLanes::kCount) {
    body(NarrowLanes{}, done, length - done);
  }
}

// A running sum in one register, so that many can be kept at once.
class LaneSum {
 public:
  template <int kRegisters>
  ONEPASS_INLINE void operator+=(const Lanes<kRegisters>& values) {
    simd::Floats added = values.raw[0];
    ONEPASS_UNROLL
    for (int r = 1; r < kRegisters; ++r) {
      added += values.raw[r];
    }
    sum_ += added;
  }

  [[nodiscard]] ONEPASS_INLINE float total() const {
    float total = 0;
    for (int lane = 0; lane < simd::kWidth; ++lane) {
      total += sum_[lane];
    }
    return total;
  }

 private:
  simd::Floats sum_{};
};

}  // namespace onepass::inline ONEPASS_ISA
