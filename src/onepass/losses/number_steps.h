// The kernels of numbers.h, written once for a team of either device.
#pragma once

#include <cstdint>

#include "onepass/core/team.h"
#include "onepass/losses/numbers.h"
#include "onepass/losses/token_math.h"

namespace onepass::losses {

template <typename Team>
ONEPASS_TEAM_CODE void perform(const Team& team, const ReadNumbers& step, int64_t /*task*/) {
  team.for_each(1, [&](int64_t) {
    const GivenNumbers given = *step.given;
    const bool is_sound = given.label_smoothing >= 0 && given.label_smoothing <= 1 &&
                          given.z_loss >= 0 && is_finite(given.z_loss) && given.softcap > 0 &&
                          is_finite(given.softcap) && is_finite(given.logit_scale) &&
                          given.temperature >= kLeastTemperature && is_finite(given.temperature);
    *step.numbers =
        without_temperature(is_sound ? given : GivenNumbers{0, 0, 1, kNaN, 1}, step.is_capped);
  });
}

struct LogitSlopes {
  float softcap, logit_scale;
};

// What a row's logits add to the slopes, from their gradient by z.
class RowSlopes {
 public:
  struct Sums {
    double softcap, logit_scale;

    ONEPASS_INLINE friend Sums operator+(const Sums& a, const Sums& b) {
      return {a.softcap + b.softcap, a.logit_scale + b.logit_scale};
    }
  };

  ONEPASS_INLINE RowSlopes(const LossNumbers& numbers, const LogitGradient& gradient)
      : numbers_(numbers), gradient_(gradient), capped_(numbers), plain_(numbers) {}

  // Without a cap, logits are measured from this one, so that an offset they share cancels exactly.
  [[nodiscard]] ONEPASS_INLINE float origin() const {
    return numbers_.softcap > 0 ? 0 : gradient_.max * sign_of(numbers_.logit_scale);
  }

  template <bool kCapped>
  [[nodiscard]] ONEPASS_INLINE LogitSlopes of(float stored, float weight, bool is_target) const {
    if constexpr (kCapped) {
      const auto [z, slope] = capped_(stored);
      const float by_z = gradient_.at_level<true>(z, capped_.rate(), weight, is_target);
      // The cap's slope never quite reaches 0, which a masked logit would magnify.
      const float by_scale = slope < kFlatSlope ? 0 : by_z * slope * stored;
      return {(by_z * z - by_scale * numbers_.logit_scale) * fast_reciprocal(numbers_.softcap),
              by_scale};
    } else {
      const float by_z =
          gradient_.at_level<true>(plain_(stored).level, plain_.rate(), weight, is_target);
      return {0, weighted_term(by_z, stored - origin())};
    }
  }

 private:
  static constexpr float kFlatSlope = 1e-20F;

  LossNumbers numbers_;
  LogitGradient gradient_;
  LogitTransform<true> capped_;
  LogitTransform<false> plain_;
};

// The part that a token has as a whole, however its classes are split.
ONEPASS_INLINE NumberSlopes slopes_of_token(const Labels& labels, const GradientInputs& saved,
                                            int64_t token) {
  const TokenWeights weights(labels, labels.numbers(), token);
  const TokenTerms terms(labels, labels.numbers(), saved.summaries[token]);
  const double upstream = saved.upstream.of_loss(token);
  const double by_smoothing = weights.own * terms.of_each / static_cast<float>(labels.classes) -
                              weights.with_class * terms.of_target;
  return {upstream * saved.normalizers->cross_entropy * by_smoothing,
          upstream * saved.normalizers->z_loss * weights.own * terms.lse * terms.lse, 0, 0};
}

// What one tile of a row adds, given the sums over its logits. The first tile brings the token's
// own part.
ONEPASS_INLINE NumberSlopes slopes_of_tile(const Labels& labels, const GradientInputs& saved,
                                           int64_t token, int64_t first_class,
                                           RowSlopes::Sums sums) {
  NumberSlopes added{};
  if (first_class == 0) {
    const RowSummary summary = saved.summaries[token];
    const TokenGradient by_z(labels, *saved.normalizers, saved.upstream, token, 1);
    const RowSlopes slopes(labels.numbers(), by_z.with(labels, summary));
    added = slopes_of_token(labels, saved, token);
    added.logit_scale = static_cast<double>(slopes.origin()) * by_z.total(labels, summary);
  }
  return added + NumberSlopes{0, 0, sums.softcap, sums.logit_scale};
}

template <typename Team>
ONEPASS_TEAM_CODE void perform(const Team& team, const AddNumberSlopes& step, int64_t row) {
  const CrossEntropyInputs& inputs = step.inputs;
  const Labels& labels = inputs.labels;
  const int64_t token = inputs.token(row);
  if (labels.is_ignored(token)) {
    return;
  }
  const RowSummary summary = step.saved.summaries[token];
  const TokenGradient by_z(labels, *step.saved.normalizers, step.saved.upstream, token, 1);
  const LogitGradient gradient = by_z.with(labels, summary);
  const RowSlopes slopes(labels.numbers(), gradient);
  const int64_t target = labels.target(token);
  const int64_t start = inputs.logits.offsets[row];
  const RowSlopes::Sums sums = team.sum(inputs.logits.columns, [&](int64_t column) {
    const int64_t index = inputs.first_class + column;
    const float weight = labels.class_weights != nullptr ? labels.class_weights[index] : 1;
    const float stored = inputs.logits.value_at(start + column);
    const LogitSlopes found = labels.options.softcap > 0
                                  ? slopes.of<true>(stored, weight, index == target)
                                  : slopes.of<false>(stored, weight, index == target);
    return RowSlopes::Sums{found.softcap, found.logit_scale};
  });
  team.for_each(1, [&](int64_t) {
    step.per_row[row] =
        step.per_row[row] + slopes_of_tile(labels, step.saved, token, inputs.first_class, sums);
  });
}

template <typename Team>
ONEPASS_TEAM_CODE void perform(const Team& team, const FinishNumberSlopes& step, int64_t /*task*/) {
  const NumberSlopes by = team.sum(step.rows, [&](int64_t row) { return step.per_row[row]; });
  team.for_each(1, [&](int64_t) {
    const LossNumbers numbers = without_temperature(*step.given, step.is_capped);
    const double temperature = step.given->temperature;
    const double by_both = by.softcap * numbers.softcap + by.logit_scale * numbers.logit_scale;
    *step.gradient = {static_cast<float>(by.label_smoothing), static_cast<float>(by.z_loss),
                      static_cast<float>(by.softcap / temperature),
                      static_cast<float>(by.logit_scale / temperature),
                      static_cast<float>(-by_both / temperature)};
  });
}

}  // namespace onepass::losses
