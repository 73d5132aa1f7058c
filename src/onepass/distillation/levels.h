// How stored logits become a softmax, at a temperature. losses/logit_math.h explains levels and
// powers.
#pragma once

#include <bit>
#include <cstdint>

#include "onepass/losses/logit_math.h"

namespace onepass::losses {

class Levels {
 public:
  Levels() = default;
  // `softcap` is 0 for none.
  Levels(float softcap, float logit_scale, float temperature)
      : capped_({0, 0, softcap > 0 ? softcap : 1, logit_scale}),
        inverse_cap_(softcap > 0 ? 1 / softcap : 0),
        sign_(sign_of(logit_scale)),
        untempered_rate_(rate_of({0, 0, softcap, logit_scale})),
        gain_(at_most(gain_of({0, 0, softcap, logit_scale}) / temperature, kLargestFinite / 2)),
        factor_(logit_scale / temperature) {}

  [[nodiscard]] ONEPASS_INLINE bool is_capped() const { return inverse_cap_ > 0; }
  [[nodiscard]] ONEPASS_INLINE bool is_identity() const { return !is_capped() && sign_ == 1; }
  [[nodiscard]] ONEPASS_INLINE float sign() const { return sign_; }
  [[nodiscard]] ONEPASS_INLINE float gain() const { return gain_; }
  [[nodiscard]] ONEPASS_INLINE float rate() const { return gain_ * kLog2E; }
  [[nodiscard]] ONEPASS_INLINE float untempered_rate() const { return untempered_rate_; }
  // From a gradient by the tempered logit to one by the stored logit, less the cap's slope.
  [[nodiscard]] ONEPASS_INLINE float factor() const { return factor_; }

  // The stored value that takes a class out of the softmax. A cap would bring -inf back.
  [[nodiscard]] ONEPASS_INLINE float absent() const { return is_identity() ? -kInfinity : kAbsent; }

  template <typename V>
  [[nodiscard]] ONEPASS_INLINE V operator()(V stored) const {
    const V level = is_capped() ? capped_(stored).level : stored * sign_;
    return select(stored == kAbsent, -kInfinity, level);
  }

  template <typename V>
  [[nodiscard]] ONEPASS_INLINE V cap_slope(V level) const {
    const V share = level * inverse_cap_;
    return at_least(1.0F - share * share, 0.0F);
  }

 private:
  static constexpr float kAbsent = -0x1.fffff6p127F;

  LogitTransform<true> capped_{{0, 0, 1, 1}};
  float inverse_cap_ = 0, sign_ = 1, untempered_rate_ = kLog2E, gain_ = 1, factor_ = 1;
};

// Of some classes. With none, or only those at -inf, the sum is 0 and the maximum is still finite.
struct SoftmaxSums {
  float max;  // the largest level
  float sum;  // of 2^power

  // What brings sums to a maximum that is at least this one.
  [[nodiscard]] ONEPASS_INLINE float fading_to(float raised, float rate) const {
    return fast_exp2((max - raised) * rate);
  }
};

ONEPASS_INLINE SoftmaxSums merge(SoftmaxSums a, SoftmaxSums b, float rate) {
  const float max = at_least(a.max, b.max);
  return {max, fmaf(a.sum, a.fading_to(max, rate), b.sum * b.fading_to(max, rate))};
}

inline constexpr uint32_t kMantissaBits = 0x7FFFFF;

// For a normal number that is positive. Past the largest power it gives infinity.
ONEPASS_INLINE float next_power_of_two(float least) {
  return std::bit_cast<float>((std::bit_cast<uint32_t>(least) + kMantissaBits) & ~kMantissaBits);
}

// The logits' gradient is stored as a multiple of a power of two, which rounds nothing. This one
// brings `bound` near the top of float16's range, so that small probabilities survive.
ONEPASS_INLINE float roomy_unit(float bound) {
  const bool is_usable = bound > 1e-25F && bound < 1e30F;
  return is_usable ? next_power_of_two(bound) * 0x1p-14F : 1;
}

}  // namespace onepass::losses
