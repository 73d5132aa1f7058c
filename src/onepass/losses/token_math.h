// Cross-entropy per token and per batch: from summaries to the loss and the gradient's factors.
#pragma once

#include <cmath>
#include <cstdint>

#include "onepass/losses/cross_entropy.h"
#include "onepass/losses/logit_math.h"

namespace onepass::losses {

// A kept token's weights. Its loss is
// on_target * (lse - z[target]) + on_each * sum of weight[c] * (lse - z[c]) + on_z * lse^2.
struct TokenWeights {
  float own, with_class, on_target, on_each, on_z;

  TokenWeights() = default;
  ONEPASS_INLINE TokenWeights(const Labels& labels, int64_t token)
      : own(labels.token_weight(token)),
        with_class(own * labels.target_weight(token)),
        on_target((1 - labels.options.label_smoothing) * with_class),
        on_each(own * labels.options.label_smoothing / static_cast<float>(labels.classes)),
        on_z(own * labels.options.z_loss) {}
};

ONEPASS_INLINE float class_weight_sum(const Labels& labels, const RowSummary& summary) {
  return labels.reads_all_weights() ? summary.weight_sum : static_cast<float>(labels.classes);
}

// The mean of z - max under the softmax.
ONEPASS_INLINE float mean_from_max(const RowSummary& summary) {
  return kLn2 * summary.exp_moment / summary.exp_sum;
}

// What the two terms of a mean are divided by. Sums over tokens are double: there can be billions.
struct Denominators {
  double cross_entropy, z_loss;

  ONEPASS_INLINE friend Denominators operator+(const Denominators& a, const Denominators& b) {
    return {a.cross_entropy + b.cross_entropy, a.z_loss + b.z_loss};
  }
};

// A mean over nothing is 0, so that a batch of padding does not poison the weights.
ONEPASS_INLINE double reciprocal_or_zero(double denominator) {
  return denominator == 0 ? 0.0 : 1 / denominator;
}

// What the reduction multiplies a term by, given what its mean would be divided by.
ONEPASS_INLINE double reduction_factor(const Labels& labels, double denominator) {
  const double sign = labels.options.is_negated ? -1 : 1;
  if (labels.normalizer != nullptr) {
    return sign * reciprocal_or_zero(*labels.normalizer);
  }
  return labels.options.reduction == Reduction::kMean ? sign * reciprocal_or_zero(denominator)
                                                      : sign;
}

struct LossTotals {
  double cross_entropy, z_loss, entropy;
  Denominators denominators;
  TokenCounts counts;

  ONEPASS_INLINE friend LossTotals operator+(const LossTotals& a, const LossTotals& b) {
    return {a.cross_entropy + b.cross_entropy,
            a.z_loss + b.z_loss,
            a.entropy + b.entropy,
            a.denominators + b.denominators,
            {a.counts.kept + b.counts.kept, a.counts.correct + b.counts.correct}};
  }
};

ONEPASS_INLINE LossTotals terms_of(const Labels& labels, int64_t token, const RowSummary& summary) {
  const TokenWeights weights(labels, token);
  const float log_sum = logf(summary.exp_sum);
  const float lse = summary.max + log_sum;
  float cross_entropy = weights.on_target * ((summary.max - summary.target_logit) + log_sum);
  if (labels.options.label_smoothing > 0) {
    cross_entropy +=
        weights.on_each * (class_weight_sum(labels, summary) * lse - summary.weighted_sum);
  }
  // A tie goes to the first class, as in argmax.
  const bool is_correct = summary.max_through_target >= summary.max &&
                          summary.max_before_target < summary.max_through_target;
  return {cross_entropy,
          weights.on_z * lse * lse,
          labels.is_class(labels.target(token)) ? log_sum - mean_from_max(summary) : kNaN,
          {weights.with_class, weights.own},
          {1, is_correct ? 1 : 0}};
}

// Merges the token's summaries, saves the result, and stores the outputs that are per token. The
// summaries of an ignored token are never read.
ONEPASS_INLINE LossTotals finish_token(const Labels& labels, int64_t token, const RowSummary* parts,
                                       int64_t part_count, const LossOutputs& outputs) {
  RowSummary summary{};
  LossTotals terms{};
  const bool is_kept = !labels.is_ignored(token);
  if (is_kept) {
    summary = merge_all(parts, part_count);
    terms = terms_of(labels, token, summary);
  }
  outputs.summaries[token] = summary;
  if (labels.options.reduction == Reduction::kNone) {
    const double factor = is_kept ? reduction_factor(labels, 1) : 0;
    outputs.loss[token] = static_cast<float>(factor * (terms.cross_entropy + terms.z_loss));
  }
  if (outputs.entropies != nullptr) {
    outputs.entropies[token] = static_cast<float>(terms.entropy);
  }
  return terms;
}

ONEPASS_INLINE void finish_batch(const Labels& labels, const LossTotals& totals,
                                 const LossOutputs& outputs) {
  const double on_cross_entropy = reduction_factor(labels, totals.denominators.cross_entropy);
  const double on_z_loss = reduction_factor(labels, totals.denominators.z_loss);
  if (labels.options.reduction != Reduction::kNone) {
    *outputs.loss =
        static_cast<float>(totals.cross_entropy * on_cross_entropy + totals.z_loss * on_z_loss);
  }
  if (outputs.normalizers != nullptr) {
    *outputs.normalizers = {static_cast<float>(on_cross_entropy), static_cast<float>(on_z_loss)};
  }
  if (outputs.counts != nullptr) {
    const double per_token = reciprocal_or_zero(static_cast<double>(totals.counts.kept));
    *outputs.counts = totals.counts;
    *outputs.details = {static_cast<float>(totals.entropy * per_token),
                        static_cast<float>(totals.z_loss * on_z_loss)};
  }
}

// The part of a kept token's gradient that can be found while its logits are still being read.
class TokenGradient {
 public:
  TokenGradient() = default;
  ONEPASS_INLINE TokenGradient(const Labels& labels, const Normalizers& normalizers,
                               const Upstream& upstream, int64_t token) {
    const TokenWeights weights(labels, token);
    const float of_loss = upstream.of_loss(token) * labels.options.logit_scale;
    on_target_ = of_loss * normalizers.cross_entropy * weights.on_target;
    on_each_ = of_loss * normalizers.cross_entropy * weights.on_each;
    on_lse_ = of_loss * normalizers.z_loss * 2 * weights.on_z;
    on_entropy_ = upstream.of_entropy(token) * labels.options.logit_scale * normalizers.entropy;
  }

  // The entropy's gradient is p * (mean of z - z), with both z measured from the maximum.
  [[nodiscard]] ONEPASS_INLINE LogitGradient with(const Labels& labels,
                                                  const RowSummary& summary) const {
    const float lse = summary.max + logf(summary.exp_sum);
    float on_probability =
        on_target_ + on_each_ * class_weight_sum(labels, summary) + on_lse_ * lse;
    float on_power = 0;
    if (on_entropy_ != 0) {
      on_probability += on_entropy_ * mean_from_max(summary);
      on_power = -kLn2 * on_entropy_ / summary.exp_sum;
    }
    return {summary.max, on_probability / summary.exp_sum, on_power, on_target_, on_each_};
  }

 private:
  float on_target_, on_each_, on_lse_, on_entropy_;
};

ONEPASS_INLINE LogitGradient gradient_of(const Labels& labels, const GradientInputs& saved,
                                         int64_t token) {
  return TokenGradient(labels, *saved.normalizers, saved.upstream, token)
      .with(labels, saved.summaries[token]);
}

// Merges the summaries of a row's segments into its token's.
ONEPASS_INLINE void store_summary(const CrossEntropyInputs& inputs, int64_t row,
                                  const RowSummary* parts, int64_t part_count, bool is_first,
                                  RowSummary* summaries) {
  if (const int64_t token = inputs.token(row); !inputs.labels.is_ignored(token)) {
    const RowSummary summary = merge_all(parts, part_count);
    summaries[token] = is_first ? summary : merge(summaries[token], summary);
  }
}

}  // namespace onepass::losses
