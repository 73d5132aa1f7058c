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
  ONEPASS_INLINE TokenWeights(const Labels& labels, const LossNumbers& numbers, int64_t token)
      : own(labels.token_weight(token)),
        with_class(own * labels.target_weight(token)),
        on_target((1 - numbers.label_smoothing) * with_class),
        on_each(own * numbers.label_smoothing / static_cast<float>(labels.classes)),
        on_z(own * numbers.z_loss) {}
};

ONEPASS_INLINE float class_weight_sum(const Labels& labels, const RowSummary& summary) {
  return labels.reads_all_weights() ? summary.weight_sum : static_cast<float>(labels.classes);
}

// A whole row's softmax, with the target kept apart from the other classes.
struct RowSoftmax {
  RowSummary others;  // against a maximum that a target's unrounded logit may have raised
  float target_power, target_share;
  float total;

  ONEPASS_INLINE RowSoftmax(const RowSummary& summary, float rate)
      : others(raised_to(summary, at_least(summary.max, summary.target_logit), rate)),
        target_power((summary.target_logit - others.max) * rate),
        target_share(fast_exp2(target_power)),
        total(target_share + others.exp_sum) {}

  // Means under the softmax: of z - max, and of z - z[target].
  [[nodiscard]] ONEPASS_INLINE float mean_from_max() const {
    return kLn2 * (others.exp_moment + target_share * finite_power(target_power)) / total;
  }
  [[nodiscard]] ONEPASS_INLINE float mean_from_target() const {
    return kLn2 * (others.exp_moment - others.exp_sum * finite_power(target_power)) / total;
  }
};

// The things that a token's loss is made of. Only `lse` depends on an offset that the row's logits
// share.
struct TokenTerms {
  float of_target;  // lse - z[target]
  float of_each;    // the sum of weight[c] * (lse - z[c])
  float lse;
  float entropy;

  ONEPASS_INLINE TokenTerms(const Labels& labels, const LossNumbers& numbers,
                            const RowSummary& summary) {
    const RowSoftmax row(summary, rate_of(numbers));
    float log_sum = 0;
    if (row.target_power > -1) {
      of_target = log1pf(row.others.exp_sum / row.target_share);
      log_sum = of_target + kLn2 * row.target_power;
    } else {
      log_sum = logf(row.total);
      of_target = (row.others.max - summary.target_logit) * gain_of(numbers) + log_sum;
    }
    of_each = class_weight_sum(labels, summary) * log_sum - kLn2 * row.others.weighted_sum;
    lse = row.others.max * gain_of(numbers) + log_sum;
    entropy = log_sum - row.mean_from_max();
  }
};

// A term that is switched off adds nothing, even if it is infinite.
ONEPASS_INLINE float weighted_term(float weight, float term) {
  return weight == 0 ? 0 : weight * term;
}

// What the two terms of a mean are divided by. Sums over tokens are double: there can be billions.
struct Denominators {
  double cross_entropy, z_loss;
  int64_t tokens;

  ONEPASS_INLINE friend Denominators operator+(const Denominators& a, const Denominators& b) {
    return {a.cross_entropy + b.cross_entropy, a.z_loss + b.z_loss, a.tokens + b.tokens};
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

struct ReductionFactors {
  double on_cross_entropy, on_z_loss;

  // Token weights that cancel leave a mean undefined. A 0 would hide that nothing trains.
  ONEPASS_INLINE ReductionFactors(const Labels& labels, const Denominators& sums) {
    const bool do_cancel = sums.tokens > 0 && sums.cross_entropy == 0 && sums.z_loss == 0;
    on_cross_entropy = reduction_factor(labels, do_cancel ? kNaN : sums.cross_entropy);
    on_z_loss = reduction_factor(labels, sums.z_loss);
  }
};

struct LossTotals {
  double cross_entropy, z_loss, entropy;
  Denominators denominators;
  int64_t correct;

  ONEPASS_INLINE friend LossTotals operator+(const LossTotals& a, const LossTotals& b) {
    return {a.cross_entropy + b.cross_entropy, a.z_loss + b.z_loss, a.entropy + b.entropy,
            a.denominators + b.denominators, a.correct + b.correct};
  }
};

ONEPASS_INLINE LossTotals terms_of(const Labels& labels, int64_t token, const RowSummary& summary) {
  const LossNumbers numbers = labels.numbers();
  const TokenWeights weights(labels, numbers, token);
  const TokenTerms terms(labels, numbers, summary);
  // A tie goes to the first class, as in argmax.
  const bool is_correct = summary.max_through_target >= summary.max &&
                          summary.max_before_target < summary.max_through_target;
  return {weights.on_target * terms.of_target + weighted_term(weights.on_each, terms.of_each),
          weighted_term(weighted_term(weights.on_z, terms.lse), terms.lse),
          labels.is_class(labels.target(token)) ? terms.entropy : kNaN,
          {weights.with_class, weights.own, 1},
          is_correct ? 1 : 0};
}

// Merges the token's summaries, saves the result, and stores the outputs that are per token. The
// summaries of an ignored token are never read.
ONEPASS_INLINE LossTotals finish_token(const Labels& labels, int64_t token, const RowSummary* parts,
                                       int64_t part_count, const LossOutputs& outputs) {
  RowSummary summary{};
  LossTotals terms{};
  const bool is_kept = !labels.is_ignored(token);
  if (is_kept) {
    summary = merge_all(labels, parts, part_count);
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
  if (outputs.token_details != nullptr) {
    const TokenTerms own(labels, labels.numbers(), summary);
    const float mean_logit = own.lse - own.of_each / static_cast<float>(labels.classes);
    outputs.token_details[token] = {static_cast<float>(terms.correct), is_kept ? mean_logit : 0};
  }
  return terms;
}

ONEPASS_INLINE void finish_batch(const Labels& labels, const LossTotals& totals,
                                 const LossOutputs& outputs) {
  const auto [on_cross_entropy, on_z_loss] = ReductionFactors(labels, totals.denominators);
  if (labels.options.reduction != Reduction::kNone) {
    *outputs.loss =
        static_cast<float>(totals.cross_entropy * on_cross_entropy + totals.z_loss * on_z_loss);
  }
  if (outputs.normalizers != nullptr) {
    *outputs.normalizers = {static_cast<float>(on_cross_entropy), static_cast<float>(on_z_loss)};
  }
  if (outputs.counts != nullptr) {
    const double per_token = reciprocal_or_zero(static_cast<double>(totals.denominators.tokens));
    *outputs.counts = {totals.denominators.tokens, totals.correct};
    *outputs.details = {static_cast<float>(totals.entropy * per_token),
                        static_cast<float>(totals.z_loss * on_z_loss)};
  }
}

// The part of a kept token's gradient that can be found while its logits are still being read.
class TokenGradient {
 public:
  TokenGradient() = default;
  // `scale` is the logit scale for the gradient by the stored logits, or 1 for that by z.
  ONEPASS_INLINE TokenGradient(const Labels& labels, const Normalizers& normalizers,
                               const Upstream& upstream, int64_t token, float scale) {
    const TokenWeights weights(labels, labels.numbers(), token);
    const float of_loss = upstream.of_loss(token) * scale;
    on_target_ = of_loss * normalizers.cross_entropy * weights.on_target;
    on_each_ = of_loss * normalizers.cross_entropy * weights.on_each;
    on_lse_ = of_loss * normalizers.z_loss * 2 * weights.on_z;
    on_entropy_ = upstream.of_entropy(token) * scale * normalizers.entropy;
  }

  // The gradient's sum over all classes, which only a z-loss makes other than 0.
  [[nodiscard]] ONEPASS_INLINE float total(const Labels& labels, const RowSummary& summary) const {
    return on_lse_ == 0 ? 0 : on_lse_ * TokenTerms(labels, labels.numbers(), summary).lse;
  }

  // The entropy's gradient is p * (mean of z - z), with both z measured from the maximum.
  [[nodiscard]] ONEPASS_INLINE LogitGradient with(const Labels& labels,
                                                  const RowSummary& summary) const {
    const RowSoftmax row(summary, rate_of(labels.numbers()));
    const float on_all = on_each_ * class_weight_sum(labels, summary) + total(labels, summary);
    float on_other = on_target_ + on_all;
    float on_own = on_all;
    float on_power = 0;
    if (on_entropy_ != 0) {
      on_other += on_entropy_ * row.mean_from_max();
      on_own += on_entropy_ * row.mean_from_target();
      on_power = -kLn2 * on_entropy_ / row.total;
    }
    // The others' share stands for 1 - p[target].
    const float of_target = on_own * row.target_share - on_target_ * row.others.exp_sum;
    return {row.others.max, on_other / row.total, on_power, of_target / row.total, on_each_};
  }

 private:
  float on_target_, on_each_, on_lse_, on_entropy_;
};

ONEPASS_INLINE LogitGradient gradient_of(const Labels& labels, const GradientInputs& saved,
                                         int64_t token) {
  return TokenGradient(labels, *saved.normalizers, saved.upstream, token,
                       labels.numbers().logit_scale)
      .with(labels, saved.summaries[token]);
}

// Merges the summaries of a row's segments into its token's.
ONEPASS_INLINE void store_summary(const CrossEntropyInputs& inputs, int64_t row,
                                  const RowSummary* parts, int64_t part_count, bool is_first,
                                  RowSummary* summaries) {
  if (const int64_t token = inputs.token(row); !inputs.labels.is_ignored(token)) {
    const RowSummary summary = merge_all(inputs.labels, parts, part_count);
    summaries[token] =
        is_first ? summary : merge(summaries[token], summary, rate_of(inputs.labels.numbers()));
  }
}

}  // namespace onepass::losses
