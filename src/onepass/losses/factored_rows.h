// The logits' gradient as a stored matrix with a factor for each row, so that nothing has to pass
// over the matrix once its rows' sums are known.
//
// The product stores, in bfloat16,
//   E[row, class] = 2^(power from the row's origin - kHeadroom) * the cap's slope,
// and once a row's sum is known its target's entry is *sealed*: replaced so that
//   gradient[row, class] = on_row * E[row, class] - on_each * weight[class].
// The gradients' products read E as it is. The factors go on the input before one of them, and on
// the result of the other. A softcap with smoothing has no such form, nor has an entropy's
// gradient.
#pragma once

#include <cmath>
#include <cstdint>

#include "onepass/losses/fused_head.h"
#include "onepass/losses/token_math.h"

namespace onepass::losses {

// The origin is a guess, the target's level. A row whose largest power from it falls outside these
// bounds is made again from its true maximum. They leave room for the factors and the products'
// sums in the range of a float.
inline constexpr float kLeastPeak = -8;
inline constexpr float kMostPeak = 80;
inline constexpr float kHeadroom = 32;

// From a level, which the cap has already squeezed. It is 0 for a masked one.
ONEPASS_INLINE float slope_at(float level, float inverse_cap) {
  const float tanh = level * inverse_cap;
#ifdef __CUDA_ARCH__
  return __saturatef(1 - tanh * tanh);
#else
  return at_least(1 - tanh * tanh, 0.0F);
#endif
}

// For an upstream gradient of 1, in the normalizers' unit.
struct RowFactors {
  float on_row = 0, on_each = 0;
  int64_t column = 0;  // of the target or its stand-in
  bool holds_target = false;
  float entry = 0;  // the target's, before it is rounded

  [[nodiscard]] ONEPASS_INLINE float rounded_entry() const {
    return to_float(from_float<BFloat16>(entry));
  }
  // The same factor, adjusted so that the target's part, usually the largest, is exact.
  [[nodiscard]] ONEPASS_INLINE float on_rounded_row() const {
    return rounded_entry() != 0 ? on_row * (entry / rounded_entry()) : on_row;
  }
};

// Some rows, and a run of classes.
struct FactoredRows {
  Labels labels;
  const int64_t* tokens;
  int64_t rows, first_class, classes;
  const RowOrigin* origins;
  GradientInputs saved;

  // For a row that is not ignored.
  [[nodiscard]] ONEPASS_INLINE RowFactors factors(int64_t row) const {
    const int64_t token = tokens[row];
    const LossNumbers numbers = labels.numbers();
    const RowSummary summary = saved.summaries[token];
    const LogitGradient gradient =
        gradient_of(labels, {saved.summaries, saved.normalizers, {}}, token);
    const float shift = (origins[row].level - gradient.max) * rate_of(numbers) + kHeadroom;
    const int64_t target = labels.target(token);
    RowFactors found{gradient.on_exp * exp2f(shift), gradient.on_each,
                     target_or_stand_in(target, first_class, classes)};
    found.holds_target = first_class + found.column == target;
    if (found.holds_target) {
      const float slope =
          numbers.softcap > 0 ? slope_at(summary.target_logit, 1 / numbers.softcap) : 1;
      const float of_target = gradient.of_target * slope;
      // The factor can vanish where the target's gradient does not: if a class in another tile is
      // far likelier, or if a z-loss cancels it. This much of the other entries is invisible.
      const float least = fabsf(of_target) * 0x1p-72F;
      found.on_row = fabsf(found.on_row) < least ? least : found.on_row;
      found.entry = found.on_row != 0 ? of_target / found.on_row : 0;
    }
    return found;
  }

  [[nodiscard]] ONEPASS_INLINE bool is_ignored(int64_t row) const {
    return labels.is_ignored(tokens[row]);
  }
  // What the factors are multiplied by.
  [[nodiscard]] ONEPASS_INLINE float upstream(int64_t row) const {
    return saved.upstream.of_loss(tokens[row]) * saved.normalizers->unit;
  }
};

void seal_targets(const CudaContext& context, const FactoredRows& rows,
                  const RowsView<void>& exponentials);

// Makes the operand that turns E into the head's gradient. Any of the results may have no data.
struct ScaledInputs {
  RowsView<const void> input = {};
  const int64_t* positions = nullptr;  // of the rows in it
  // In bfloat16. It may have up to 32 more columns, as if the input went on with a 1 and then
  // zeros.
  RowsView<void> scaled = {};
  float* on_rows = nullptr;  // the factors themselves
  float* on_each = nullptr;  // negated
};

void scale_inputs(const CudaContext& context, const FactoredRows& rows, const ScaledInputs& step);

// Turns E * weight into the input's gradient.
struct InputGradient {
  RowsView<const void> products;  // may be the destination
  StridedView<const void, 2> weight;
  const float* weight_sums;  // its rows times their classes' weights; null with no smoothing
  const float* addend;       // contiguous rows from the other classes, or null
  RowsView<void> destination;
  const int64_t* positions;  // of the rows in it, or null
};

void finish_input_gradient(const CudaContext& context, const FactoredRows& rows,
                           const InputGradient& step);

// Rounds the head's gradient from its float32 sums, and adds what smoothing gives each class.
struct SmoothedGradient {
  RowsView<const void> sums;
  const float* scale;
  const float* on_each;  // for a class of weight 1, and not scaled
  const float* weights;  // or null for ones
  RowsView<void> destination;
};

void smooth_weight_gradient(const CudaContext& context, const SmoothedGradient& step);

// A weighted sum of a matrix's rows, in float32. A row of weight 0 is not read.
struct RowSum {
  RowsView<const void> matrix = {};
  int64_t rows = 0;
  const int64_t* positions = nullptr;  // of the rows in it
  const float* weights = nullptr;      // or else ones
  float* sums = nullptr;
};

void sum_rows(const CudaContext& context, const RowSum& step);

}  // namespace onepass::losses
