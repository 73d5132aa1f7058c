// What one class adds to a divergence, and to its gradient. docs/distillation.md has the formulas.
//
// Written as usual, the terms have both signs and nearly cancel for a student near its teacher.
// Here each has t - s taken off, which sums to 0. That leaves terms that are never negative, and
// where t is near s they come from series in the log-ratio, with no subtraction of probabilities.
#pragma once

#include "onepass/core/scalar_math.h"

namespace onepass::losses {

template <typename V>
struct ClassTerms {
  V excess;  // t - s
  V loss;
  // The gradient by the student's logit is its pull, less s times the sum of all pulls.
  V pull;
};

// ln(1 + x) - x. `whole` is 1 + x, found without that addition.
template <typename V>
ONEPASS_INLINE V log_less_linear(V x, V whole) {
  const V square = x * x;
  const V high_terms = -1.0F / 4 + x * (1.0F / 5 + x * (-1.0F / 6 + x * (1.0F / 7)));
  const V series = square * (-0.5F + x * (1.0F / 3 + x * high_terms));
  return select(square < 1.0F / 64, series,
                fast_log2(at_least(whole, kSmallestNormal)) * kLn2 - x);
}

// The two weights of the mixture. Each is rounded by itself, since beta may be very near 1.
struct Mixture {
  float of_teacher, of_student;

  [[nodiscard]] ONEPASS_INLINE bool is_forward() const { return of_teacher == 0; }
  [[nodiscard]] ONEPASS_INLINE bool is_reverse() const { return of_student == 0; }
  // Near the teacher, the divergence is this times half the log-ratio's variance.
  [[nodiscard]] ONEPASS_INLINE float curvature() const {
    return is_forward() || is_reverse() ? 1 : of_teacher * of_student;
  }

  // `log_ratio` is ln(t / s). It is infinite where one of them is 0, and NaN where both are.
  template <typename V>
  [[nodiscard]] ONEPASS_INLINE ClassTerms<V> terms(V s, V t, V log_ratio) const {
    const V r = log_ratio;
    const V square = r * r;
    const auto is_near = square < 1.0F / 16;
    const V high_terms = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720));
    const V bend = square * (0.5F + r * (1.0F / 6 + r * high_terms)) * s;  // s (e^r - 1 - r)
    const V excess = select(is_near, s * r + bend, t - s);
    if (is_forward()) {
      const V far = select(t == 0.0F, 0.0F, t * r) - excess;
      return {excess, select(is_near, r * excess - bend, far), -excess};
    }
    if (is_reverse()) {
      const V pull = select(s == 0.0F, 0.0F, -s * r);
      return {excess, select(is_near, bend, excess + pull), pull};
    }
    const V inverse_mixture =
        fast_reciprocal(at_least(t * of_teacher + s * of_student, kSmallestNormal));
    const V relative = excess * inverse_mixture;
    const V above = relative * of_student;   // t / m - 1
    const V below = relative * -of_teacher;  // s / m - 1
    const V of_t = log_less_linear(above, t * inverse_mixture);
    const V of_s = log_less_linear(below, s * inverse_mixture);
    const V weighted_s = s * of_student;
    const V weighted_t_part = (t * of_t + above * excess) * of_teacher;
    return {excess, weighted_t_part + weighted_s * of_s, weighted_s * (of_s + below)};
  }
};

}  // namespace onepass::losses
