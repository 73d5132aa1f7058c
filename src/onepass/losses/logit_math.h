// Cross-entropy per logit. `V` is float on a GPU and Lanes on a CPU.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "onepass/core/scalar_math.h"
#include "onepass/losses/cross_entropy.h"

namespace onepass::losses {

// Bounds the serial merge of a row's summaries, however wide the row.
inline constexpr int64_t kMaxSegmentsPerRow = 1024;

// The power of 2 that gives exp(value - max). The difference comes first: folded into one
// multiply-add, huge logits would not cancel.
template <typename V>
ONEPASS_INLINE V power_from_max(V value, V max) {
  return (value - max) * kLog2E;
}

// From a stored logit to the one that the softmax sees: scaled, then capped with tanh.
template <bool kCapped>
class LogitTransform {
 public:
  template <typename V>
  struct Result {
    V value, slope;  // the slope leaves out the scale
  };

  ONEPASS_INLINE explicit LogitTransform(const CrossEntropyOptions& options)
      : scale_(options.logit_scale),
        cap_(options.softcap),
        rate_(kCapped ? 2 * kLog2E * options.logit_scale / options.softcap : 0) {}

  template <typename V>
  ONEPASS_INLINE Result<V> operator()(V logit) const {
    if constexpr (kCapped) {
      // tanh x = 1 - 2 / (1 + e^2x). The GPU's own tanh has 11 bits: 0.015 under a cap of 30.
      const V growth = fast_exp2(at_most(logit * rate_, 100.0F));
      const V share = fast_reciprocal(1.0F + growth);
      // growth * share is 1 - share, without its cancellation near the lower cap.
      return {cap_ - 2 * cap_ * share, growth * share * (4.0F * share)};
    } else {
      return {logit * scale_, 1.0F};
    }
  }

  [[nodiscard]] ONEPASS_INLINE bool is_rising() const { return scale_ >= 0; }

  // power_from_max(value, max), given also the stored logits that those two came from.
  [[nodiscard]] ONEPASS_INLINE float power_from(float stored, float value, float stored_max,
                                                float max) const {
    return kCapped ? power_from_max(value, max) : (stored - stored_max) * (scale_ * kLog2E);
  }

 private:
  float scale_, cap_, rate_;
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

// A softmax's sums in one pass: they are rescaled whenever the maximum rises.
template <typename V, bool kDetailed>
struct RunningSoftmax {
  // Finite, so that masked logits of -inf give exp(-inf) and not NaN.
  V max = -kLargestFinite;
  V exp_sum = 0.0F;
  V exp_moment = 0.0F;
  V max_before_target = -kInfinity;
  V max_through_target = -kInfinity;

  ONEPASS_INLINE void raise_to(V raised) {
    const V power = power_from_max(max, raised);
    const V factor = fast_exp2(power);
    if constexpr (kDetailed) {
      exp_moment = (exp_moment + exp_sum * finite_power(power)) * factor;
    }
    exp_sum = exp_sum * factor;
    max = raised;
  }

  // Takes in all but a value's part of exp_sum, which it returns. Its class is `past_target` plus
  // `further` after the target.
  ONEPASS_INLINE V observe(V value, V power, V past_target, float further) {
    const V share = fast_exp2(power);
    if constexpr (kDetailed) {
      exp_moment += share * finite_power(power);
      max_before_target =
          select(past_target < -further, at_least(max_before_target, value), max_before_target);
      max_through_target =
          select(past_target <= -further, at_least(max_through_target, value), max_through_target);
    }
    return share;
  }

  // The first value's class is `past_target` after the target, and each next one's `step` more.
  template <size_t kCount>
  ONEPASS_INLINE void absorb(const std::array<V, kCount>& values, V past_target, float step) {
    V raised = max;
    ONEPASS_UNROLL
    for (size_t index = 0; index < kCount; ++index) {
      raised = at_least(raised, values[index]);
    }
    raise_to(raised);
    V added = 0.0F;
    ONEPASS_UNROLL
    for (size_t index = 0; index < kCount; ++index) {
      const V share = observe(values[index], power_from_max(values[index], max), past_target,
                              step * static_cast<float>(index));
      added = index == 0 ? share : added + share;
    }
    exp_sum += added;
  }
};

// The summary's sums against a maximum that is at least its own.
ONEPASS_INLINE RowSummary raised_to(RowSummary summary, float max) {
  RunningSoftmax<float, true> sums{summary.max, summary.exp_sum, summary.exp_moment};
  sums.raise_to(max);
  summary.max = max;
  summary.exp_sum = sums.exp_sum;
  summary.exp_moment = sums.exp_moment;
  return summary;
}

ONEPASS_INLINE RowSummary merge(const RowSummary& first, const RowSummary& second) {
  const float max = at_least(first.max, second.max);
  const RowSummary a = raised_to(first, max);
  const RowSummary b = raised_to(second, max);
  return {max,
          a.exp_sum + b.exp_sum,
          a.weighted_sum + b.weighted_sum,
          a.weight_sum + b.weight_sum,
          a.target_logit + b.target_logit,
          a.exp_moment + b.exp_moment,
          at_least(a.max_before_target, b.max_before_target),
          at_least(a.max_through_target, b.max_through_target)};
}

ONEPASS_INLINE RowSummary merge_all(const RowSummary* parts, int64_t count, int64_t stride = 1) {
  RowSummary summary = parts[0];
  for (int64_t part = 1; part < count; ++part) {
    summary = merge(summary, parts[part * stride]);
  }
  return summary;
}

// A token's gradient by its logits, with the upstream gradient already folded in, so that nothing
// is rounded to half precision before a loss scale reaches it.
struct LogitGradient {
  float max, on_exp, on_power, on_target, on_each;

  // `label_share` is on_each * the class's weight, plus on_target for the target.
  template <typename Kind, typename V>
  [[nodiscard]] ONEPASS_INLINE V at(const Kind::Transform& transform, V stored,
                                    V label_share) const {
    const auto logit = transform(stored);
    const V power = power_from_max<V>(logit.value, max);
    V factor = on_exp;
    if constexpr (Kind::kDetailed) {
      factor += on_power * finite_power(power);
    }
    return (factor * fast_exp2(power) - label_share) * logit.slope;
  }
};

}  // namespace onepass::losses
