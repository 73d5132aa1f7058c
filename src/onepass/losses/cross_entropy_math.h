// Cross-entropy per logit and per row. `V` is float on a GPU and Lanes on a CPU.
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

// From a stored logit to the one that the softmax sees: scaled, then capped with tanh.
template <bool kCapped>
class LogitTransform {
 public:
  template <typename V>
  struct Result {
    V value, slope;
  };

  ONEPASS_INLINE explicit LogitTransform(const CrossEntropyOptions& options)
      : scale_(options.logit_scale),
        cap_(options.softcap),
        rate_(kCapped ? 2 * kLog2E * options.logit_scale / options.softcap : 0) {}

  template <typename V>
  ONEPASS_INLINE Result<V> operator()(V logit) const {
    if constexpr (kCapped) {
      // tanh x = 1 - 2 / (1 + e^2x). The GPU's own tanh has 11 bits: 0.015 under a cap of 30.
      const V share = fast_reciprocal(1.0F + fast_exp2(at_most(logit * rate_, 100.0F)));
      return {cap_ - 2 * cap_ * share, 4 * scale_ * (share - share * share)};
    } else {
      return {logit * scale_, scale_};
    }
  }

 private:
  float scale_, cap_, rate_;
};

// Whether every class's weight is needed, rather than the target's alone.
ONEPASS_INLINE bool reads_all_weights(const CrossEntropyInputs& inputs) {
  return inputs.class_weights != nullptr && inputs.options.label_smoothing > 0;
}

// Calls `body(T{}, capped, weighted)` with compile-time constants.
template <typename Body>
void with_variant(const CrossEntropyInputs& inputs, const Body& body) {
  const auto with_flag = [](bool flag, const auto& next) {
    flag ? next(std::true_type{}) : next(std::false_type{});
  };
  with_element_type(inputs.logits.dtype, [&](auto element) {
    with_flag(inputs.options.softcap > 0, [&](auto capped) {
      with_flag(reads_all_weights(inputs), [&](auto weighted) { body(element, capped, weighted); });
    });
  });
}

// The difference comes first: folded into one multiply-add, huge logits would not cancel.
template <typename V>
ONEPASS_INLINE V exp_from_max(V value, V max) {
  return fast_exp2((value - max) * kLog2E);
}

// A softmax's denominator in one pass: the sum is rescaled whenever the maximum rises.
template <typename V>
struct RunningSoftmax {
  // Finite, so that masked logits of -inf give exp(-inf) and not NaN.
  V max = -kLargestFinite;
  V exp_sum = 0.0F;

  template <size_t kCount>
  ONEPASS_INLINE void absorb(const std::array<V, kCount>& values) {
    V raised = max;
    ONEPASS_UNROLL
    for (size_t index = 0; index < kCount; ++index) {
      raised = at_least(raised, values[index]);
    }
    V added = exp_from_max(values[0], raised);
    ONEPASS_UNROLL
    for (size_t index = 1; index < kCount; ++index) {
      added += exp_from_max(values[index], raised);
    }
    exp_sum = exp_sum * exp_from_max(max, raised) + added;
    max = raised;
  }
};

ONEPASS_INLINE RowSummary merge(const RowSummary& a, const RowSummary& b) {
  const float max = at_least(a.max, b.max);
  return {max, a.exp_sum * exp_from_max(a.max, max) + b.exp_sum * exp_from_max(b.max, max),
          a.weighted_sum + b.weighted_sum, a.weight_sum + b.weight_sum};
}

ONEPASS_INLINE bool is_ignored(const CrossEntropyInputs& inputs, int64_t row) {
  return inputs.target[row] == inputs.options.ignore_index;
}

// A row that is not ignored. Its loss is
// on_target * (lse - z[target]) + on_each * sum of weight[c] * (lse - z[c]), plus the z-loss.
struct RowLabel {
  int64_t target;
  float target_weight, on_target, on_each, weight_sum;

  ONEPASS_INLINE RowLabel(const CrossEntropyInputs& inputs, int64_t row, const RowSummary& summary)
      : target(inputs.target[row]) {
    const auto classes = static_cast<float>(inputs.logits.columns);
    if (target < 0 || target >= inputs.logits.columns) {
      target = 0;
      target_weight = kNaN;
    } else {
      target_weight = inputs.class_weights != nullptr ? inputs.class_weights[target] : 1.0F;
    }
    on_target = (1 - inputs.options.label_smoothing) * target_weight;
    on_each = inputs.options.label_smoothing / classes;
    weight_sum = reads_all_weights(inputs) ? summary.weight_sum : classes;
  }
};

// Sums over rows, in double: there can be billions of them.
struct LossTotals {
  double cross_entropy, z_loss, weight, count;

  ONEPASS_INLINE friend LossTotals operator+(const LossTotals& a, const LossTotals& b) {
    return {a.cross_entropy + b.cross_entropy, a.z_loss + b.z_loss, a.weight + b.weight,
            a.count + b.count};
  }
};

// Merges the row's summaries, saves the result, and stores its loss if that is not reduced.
// The summaries of an ignored row are never read.
ONEPASS_INLINE LossTotals finish_row(const CrossEntropyInputs& inputs, int64_t row,
                                     const RowSummary* parts, int64_t part_count, float* loss,
                                     const StateToWrite& state) {
  const CrossEntropyOptions& options = inputs.options;
  RowSummary summary{};
  LossTotals terms{};
  if (!is_ignored(inputs, row)) {
    summary = parts[0];
    for (int64_t part = 1; part < part_count; ++part) {
      summary = merge(summary, parts[part]);
    }
    const RowLabel label(inputs, row, summary);
    const float stored = inputs.logits.value_at(inputs.logits.offsets[row] + label.target);
    const float logit = options.softcap > 0 ? LogitTransform<true>(options)(stored).value
                                            : LogitTransform<false>(options)(stored).value;
    const float log_sum = logf(summary.exp_sum);
    const float lse = summary.max + log_sum;
    float cross_entropy = label.on_target * ((summary.max - logit) + log_sum);
    if (options.label_smoothing > 0) {
      cross_entropy += label.on_each * (label.weight_sum * lse - summary.weighted_sum);
    }
    terms = {cross_entropy, options.z_loss * lse * lse, label.target_weight, 1};
  }
  state.summaries[row] = summary;
  if (options.reduction == Reduction::kNone) {
    loss[row] = static_cast<float>(terms.cross_entropy + terms.z_loss);
  }
  return terms;
}

ONEPASS_INLINE void finish_loss(Reduction reduction, const LossTotals& totals, float* loss,
                                const StateToWrite& state) {
  // A mean over nothing is 0, so that a batch of padding does not poison the weights.
  const auto factor = [&](double denominator) {
    if (reduction != Reduction::kMean) {
      return 1.0;
    }
    return denominator == 0 ? 0.0 : 1 / denominator;
  };
  const double per_weight = factor(totals.weight);
  const double per_token = factor(totals.count);
  *state.normalizers = {static_cast<float>(per_weight), static_cast<float>(per_token)};
  if (reduction != Reduction::kNone) {
    *loss = static_cast<float>(totals.cross_entropy * per_weight + totals.z_loss * per_token);
  }
}

// The gradient of a row that is not ignored, with the upstream gradient already folded in, so that
// nothing is rounded to half precision before a loss scale reaches it.
struct RowGradient {
  int64_t target;
  float max, on_exp, on_target, on_each;

  ONEPASS_INLINE RowGradient(const CrossEntropyInputs& inputs, const StateToRead& state,
                             const Upstream& grad_loss, int64_t row) {
    const RowSummary summary = state.summaries[row];
    const RowLabel label(inputs, row, summary);
    const float upstream = grad_loss.as<float>()[row * grad_loss.strides[0]];
    const float scale = upstream * state.normalizers->cross_entropy;
    target = label.target;
    max = summary.max;
    on_target = scale * label.on_target;
    on_each = scale * label.on_each;
    const float lse = summary.max + logf(summary.exp_sum);
    const float from_z = upstream * state.normalizers->z_loss * 2 * inputs.options.z_loss * lse;
    on_exp = (on_target + on_each * label.weight_sum + from_z) / summary.exp_sum;
  }

  // `label_share` is on_each * the class's weight, plus on_target for the target.
  template <bool kCapped, typename V>
  [[nodiscard]] ONEPASS_INLINE V at(const LogitTransform<kCapped>& transform, V stored,
                                    V label_share) const {
    const auto logit = transform(stored);
    return (on_exp * exp_from_max<V>(logit.value, max) - label_share) * logit.slope;
  }
};

}  // namespace onepass::losses
