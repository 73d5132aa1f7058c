// Cross-entropy per logit. `V` is float on a GPU and Lanes on a CPU.
//
// The softmax sees z, the stored logit after scaling and capping. Scaling rounds, and for logits
// that share a large offset the rounding is larger than their differences. So the loops compare
// *levels*, where z = gain * level, and apply the gain only to a level's distance from the row's
// maximum. That gives its *power*: exp(z - max z) = 2^power.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "onepass/core/scalar_math.h"
#include "onepass/losses/cross_entropy.h"

namespace onepass::losses {

// Bounds the serial merge of a row's summaries, however wide the row.
inline constexpr int64_t kMaxSegmentsPerRow = 1024;

ONEPASS_INLINE float gain_of(const LossNumbers& numbers) {
  return numbers.softcap > 0 || numbers.logit_scale == 0 ? 1 : fabsf(numbers.logit_scale);
}

// From a difference of levels to a power.
ONEPASS_INLINE float rate_of(const LossNumbers& numbers) {
  return at_most(gain_of(numbers) * kLog2E, kLargestFinite);
}

// 1, -1 or 0. A NaN stays.
ONEPASS_INLINE float sign_of(float value) { return fabsf(value) > 0 ? copysignf(1, value) : value; }

// From a stored logit to its level. With a cap that is z. Without one it is the logit times the
// scale's sign, which is exact.
template <bool kCapped>
class LogitTransform {
 public:
  template <typename V>
  struct Result {
    V level, slope;  // the slope is that of z, less the scale
  };

  ONEPASS_INLINE explicit LogitTransform(const LossNumbers& numbers)
      : factor_(kCapped ? 2 * kLog2E * numbers.logit_scale / numbers.softcap
                        : sign_of(numbers.logit_scale)),
        cap_(numbers.softcap),
        rate_(kCapped ? kLog2E : rate_of(numbers)) {}

  template <typename V>
  ONEPASS_INLINE Result<V> operator()(V logit) const {
    if constexpr (kCapped) {
      // tanh x = 1 - 2 / (1 + e^2x). The GPU's own tanh has 11 bits: 0.015 under a cap of 30.
      const V growth = fast_exp2(at_most(logit * factor_, 100.0F));
      const V share = fast_reciprocal(1.0F + growth);
      // growth * share is 1 - share, without its cancellation near the lower cap.
      return {cap_ - 2 * cap_ * share, growth * share * (4.0F * share)};
    } else {
      return {logit * factor_, 1.0F};
    }
  }

  // The next three are for a GPU, whose exponential may overflow. Only the slope above needs it not
  // to. A *gap* is how far a level lies below the cap, from 0 there to 1 at minus the cap.
  [[nodiscard]] ONEPASS_INLINE float gap_of(float logit) const {
    return fast_reciprocal(1 + fast_exp2(logit * factor_));
  }
  [[nodiscard]] ONEPASS_INLINE float level_at(float gap) const { return cap_ - 2 * cap_ * gap; }
  [[nodiscard]] ONEPASS_INLINE float level_alone(float logit) const {
    return kCapped ? level_at(gap_of(logit)) : logit * factor_;
  }

  [[nodiscard]] ONEPASS_INLINE bool is_rising() const { return factor_ >= 0; }
  [[nodiscard]] ONEPASS_INLINE bool is_identity() const { return !kCapped && factor_ == 1; }
  [[nodiscard]] ONEPASS_INLINE float rate() const { return rate_; }

 private:
  float factor_, cap_, rate_;
};

// The choices that loops are compiled for.
template <typename T, bool kIsCapped, bool kIsWeighted, bool kIsDetailed>
struct Variant {
  using Element = T;
  using Transform = LogitTransform<kIsCapped>;
  static constexpr bool kWeighted = kIsWeighted;
  static constexpr bool kDetailed = kIsDetailed;
};

// Calls `body(Variant{})`.
template <typename Body>
void with_variant(const CrossEntropyInputs& inputs, const Body& body) {
  const auto with_flag = [](bool flag, const auto& next) {
    flag ? next(std::true_type{}) : next(std::false_type{});
  };
  const Labels& labels = inputs.labels;
  with_element_type(inputs.logits.dtype, [&]<typename T>(T) {
    with_flag(labels.options.softcap > 0, [&]<typename Capped>(Capped) {
      with_flag(labels.reads_all_weights(), [&]<typename Weighted>(Weighted) {
        with_flag(labels.options.is_detailed, [&]<typename Detailed>(Detailed) {
          body(Variant<T, Capped::value, Weighted::value, Detailed::value>{});
        });
      });
    });
  });
}

// For multiplying by 2^power, which is 0 long before this bound: -inf would give NaN.
template <typename V>
ONEPASS_INLINE V finite_power(V power) {
  return at_least(power, -256.0F);
}

// A softmax's sums in one pass: they are moved along whenever the maximum rises. Every weight is 1
// unless `kWeighted`.
template <typename V, bool kWeighted, bool kDetailed>
struct RunningSoftmax {
  float rate = kLog2E;
  // Finite, so that masked logits of -inf give exp(-inf) and not NaN.
  V max = -kLargestFinite;
  V exp_sum = 0.0F;
  V weighted_sum = 0.0F;
  V weight_sum = 0.0F;
  V exp_moment = 0.0F;
  V max_before_target = -kInfinity;
  V max_through_target = -kInfinity;

  ONEPASS_INLINE void raise_to(V raised) {
    const V power = (max - raised) * rate;
    const V factor = fast_exp2(power);
    if constexpr (kDetailed) {
      exp_moment = (exp_moment + exp_sum * finite_power(power)) * factor;
    }
    exp_sum = exp_sum * factor;
    weighted_sum += weighted(weight_sum, power);
    max = raised;
  }

  // Takes in levels that are at most `max`. The first one's class is `past_target` after the
  // target, and each next one's `step` more.
  template <size_t kCount>
  ONEPASS_INLINE void observe(const std::array<V, kCount>& levels,
                              const std::array<V, kCount>& weights, V past_target, float step,
                              bool holds_target) {
    // Few runs hold the target, and the others are spared a test of each class.
    if (holds_target) [[unlikely]] {
      add<true>(levels, weights, past_target, step);
    } else {
      add<false>(levels, weights, past_target, step);
    }
  }

  // The same for any levels.
  template <size_t kCount>
  ONEPASS_INLINE void absorb(const std::array<V, kCount>& levels,
                             const std::array<V, kCount>& weights, V past_target, float step,
                             bool holds_target) {
    V raised = max;
    ONEPASS_UNROLL
    for (size_t index = 0; index < kCount; ++index) {
      raised = at_least(raised, levels[index]);
    }
    raise_to(raised);
    observe(levels, weights, past_target, step, holds_target);
  }

 private:
  template <bool kHoldsTarget, size_t kCount>
  ONEPASS_INLINE void add(const std::array<V, kCount>& levels,
                          [[maybe_unused]] const std::array<V, kCount>& weights,
                          [[maybe_unused]] V past_target, float step) {
    V added = 0.0F;
    ONEPASS_UNROLL
    for (size_t index = 0; index < kCount; ++index) {
      [[maybe_unused]] const float further = step * static_cast<float>(index);
      const V level = levels[index];
      const V power = (level - max) * rate;
      V share = fast_exp2(power);
      if constexpr (kHoldsTarget) {
        share = select(past_target == -further, 0.0F, share);
      }
      added = index == 0 ? share : added + share;
      if constexpr (kWeighted) {
        weighted_sum += weighted(weights[index], power);
        weight_sum += weights[index];
      } else {
        weighted_sum += power;
      }
      if constexpr (kDetailed) {
        exp_moment += share * finite_power(power);
        max_before_target =
            select(past_target < -further, at_least(max_before_target, level), max_before_target);
        max_through_target = select(past_target <= -further, at_least(max_through_target, level),
                                    max_through_target);
      }
    }
    exp_sum += added;
    if constexpr (!kWeighted) {
      weight_sum += static_cast<float>(kCount);
    }
  }

  // A weight of 0 gives 0 even for a masked logit.
  ONEPASS_INLINE static V weighted(V weight, V power) {
    return weight * at_least(power, -kLargestFinite);
  }
};

// The summary's sums against a maximum that is at least its own.
ONEPASS_INLINE RowSummary raised_to(RowSummary summary, float max, float rate) {
  RunningSoftmax<float, true, true> sums{rate,
                                         summary.max,
                                         summary.exp_sum,
                                         summary.weighted_sum,
                                         summary.weight_sum,
                                         summary.exp_moment};
  sums.raise_to(max);
  summary.max = max;
  summary.exp_sum = sums.exp_sum;
  summary.weighted_sum = sums.weighted_sum;
  summary.exp_moment = sums.exp_moment;
  return summary;
}

ONEPASS_INLINE RowSummary merge(const RowSummary& first, const RowSummary& second, float rate) {
  const float max = at_least(first.max, second.max);
  const RowSummary a = raised_to(first, max, rate);
  const RowSummary b = raised_to(second, max, rate);
  return {max,
          a.exp_sum + b.exp_sum,
          a.weighted_sum + b.weighted_sum,
          a.weight_sum + b.weight_sum,
          a.target_logit + b.target_logit,
          a.exp_moment + b.exp_moment,
          at_least(a.max_before_target, b.max_before_target),
          at_least(a.max_through_target, b.max_through_target)};
}

ONEPASS_INLINE RowSummary merge_all(const Labels& labels, const RowSummary* parts, int64_t count,
                                    int64_t stride = 1) {
  const float rate = rate_of(labels.numbers());
  RowSummary summary = parts[0];
  for (int64_t part = 1; part < count; ++part) {
    summary = merge(summary, parts[part * stride], rate);
  }
  return summary;
}

// A token's gradient by its logits, with the upstream gradient already folded in, so that nothing
// is rounded to half precision before a loss scale reaches it.
struct LogitGradient {
  float max, on_exp, on_power;
  float of_target;  // in place of of_other's result
  float on_each;    // times a class's weight, it is taken off either

  template <bool kDetailed, typename V>
  [[nodiscard]] ONEPASS_INLINE V of_other(V level, float rate) const {
    const V power = (level - max) * rate;
    V factor = on_exp;
    if constexpr (kDetailed) {
      factor += on_power * finite_power(power);
    }
    return factor * fast_exp2(power);
  }

  // Before the cap's slope.
  template <bool kDetailed, typename V, typename Mask>
  [[nodiscard]] ONEPASS_INLINE V at_level(V level, float rate, V weight, Mask is_target) const {
    return select(is_target, of_target, of_other<kDetailed>(level, rate)) - on_each * weight;
  }

  template <typename Kind, typename V, typename Mask>
  [[nodiscard]] ONEPASS_INLINE V at(const Kind::Transform& transform, V stored, V weight,
                                    Mask is_target) const {
    const auto logit = transform(stored);
    return at_level<Kind::kDetailed>(logit.level, transform.rate(), weight, is_target) *
           logit.slope;
  }

  // For a class that is not the target.
  template <typename Kind, typename V>
  [[nodiscard]] ONEPASS_INLINE V at(const Kind::Transform& transform, V stored, V weight) const {
    const auto logit = transform(stored);
    return (of_other<Kind::kDetailed>(logit.level, transform.rate()) - on_each * weight) *
           logit.slope;
  }
};

}  // namespace onepass::losses
