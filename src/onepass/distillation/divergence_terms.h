// What one class adds to a divergence, and to its gradient. docs/distillation.md has the formulas.
//
// Written as usual, the terms have both signs and nearly cancel for a student near its teacher.
// Here each has t - s taken off, which sums to 0. That leaves terms that are never negative, and
// where t is near s they come from series in the log-ratio, with no subtraction of probabilities.
// A row that is far from its teacher has no need of that, and takes the usual terms, in less than
// half the instructions.
#pragma once

#include <cstdint>

#include "onepass/core/scalar_math.h"
#include "onepass/losses/logit_math.h"

namespace onepass::losses {

// What the terms of a row's classes share.
struct alignas(16) RowScales {
  float student_max, teacher_max, per_student_sum, per_teacher_sum;
  float gap_of_maxima, log_of_sums;  // the teacher's against the student's
  float on_label, others_sum;        // for the cross-entropy
};

// One class under both models.
template <typename V>
struct ClassPair {
  V power, teacher_power;
  V s, t;
  V log_ratio;  // ln(t / s), which is infinite where one of them is 0, and NaN where both are
};

template <typename V>
struct ClassTerms {
  V excess;  // t - s
  V loss;
  // The gradient by the student's logit is its pull, less s times the sum of all pulls.
  V pull;
};

// Either model's probability p of a class, beside the mixture's, m.
template <typename V>
struct BesideMixture {
  V log_ratio;  // ln(p / m)
  V term;       // p ln(p / m) - (p - m)

  ONEPASS_INLINE BesideMixture(V p, V p_less_m, V inverse_m) {
    const V x = p_less_m * inverse_m;
    const V square = x * x;
    const auto is_near = square < 1.0F / 64;
    const V high_terms = -1.0F / 4 + x * (1.0F / 5 + x * (-1.0F / 6 + x * (1.0F / 7)));
    const V bend = square * (-0.5F + x * (1.0F / 3 + x * high_terms));  // ln(1 + x) - x
    log_ratio =
        select(is_near, x + bend, fast_log2(at_least(p * inverse_m, kSmallestNormal)) * kLn2);
    term = select(is_near, p * bend + p_less_m * x, p * log_ratio - p_less_m);
  }
};

// With equal weights, the series are in the log-ratio's square and need few terms.
template <typename V>
ONEPASS_INLINE ClassTerms<V> even_terms(V s, V t, V r) {
  const V square = r * r;
  const auto is_near = square < 1.0F / 4;
  const V both = s + t;
  // With h = r / 2, these are (s + t) tanh h, (s + t) (h tanh h - ln cosh h) / 2, and
  // -s (h + ln cosh h) / 2.
  const V excess = both * r * (0.5F + square * (-1.0F / 24 + square * (1.0F / 240)));
  const V high_terms = 1.0F / 1152 + square * (-17.0F / 184320);
  const V loss = both * square * (1.0F / 16 + square * (-1.0F / 128 + square * high_terms));
  const V pull =
      s * (r * -0.25F + square * (-1.0F / 16 + square * (1.0F / 384 + square * (-1.0F / 5760))));

  const V inverse_m = fast_reciprocal(at_least(both * 0.5F, kSmallestNormal));
  const V far_pull = s * fast_log2(at_least(s * inverse_m, kSmallestNormal)) * (kLn2 / 2);
  const V far_loss =
      far_pull + t * fast_log2(at_least(t * inverse_m, kSmallestNormal)) * (kLn2 / 2);
  return {select(is_near, excess, t - s), select(is_near, loss, far_loss),
          select(is_near, pull, far_pull)};
}

// kEven is the mixture of Jensen-Shannon itself, with a beta of one half.
enum class DivergenceKind : uint8_t { kForward, kReverse, kEven, kMixed };

// The two weights of the mixture. Each is rounded by itself, since beta may be very near 1.
struct Mixture {
  float of_teacher, of_student;

  [[nodiscard]] ONEPASS_INLINE bool is_forward() const { return of_teacher == 0; }
  [[nodiscard]] ONEPASS_INLINE bool is_reverse() const { return of_student == 0; }
  [[nodiscard]] ONEPASS_INLINE bool is_even() const { return of_teacher == of_student; }
  // Near the teacher, the divergence is this times half the log-ratio's variance.
  [[nodiscard]] ONEPASS_INLINE float curvature() const {
    return is_forward() || is_reverse() ? 1 : of_teacher * of_student;
  }

  // They have no excess, since nothing is taken off.
  template <DivergenceKind kKind, typename V>
  [[nodiscard]] ONEPASS_INLINE ClassTerms<V> usual_terms(const ClassPair<V>& pair,
                                                         const RowScales& row) const {
    const auto& [power, teacher_power, s, t, log_ratio] = pair;
    if constexpr (kKind == DivergenceKind::kForward) {
      return {0.0F, select(t == 0.0F, 0.0F, t * log_ratio), s - t};
    } else if constexpr (kKind == DivergenceKind::kReverse) {
      const V pull = select(s == 0.0F, 0.0F, -s * log_ratio);
      return {0.0F, pull, pull};
    } else {
      // As a power of the student's, which is small for the classes that matter, and so is precise.
      const float sum = fast_reciprocal(row.per_student_sum);
      const V mixed =
          fast_log2(at_least(t * (of_teacher * sum) + s * (of_student * sum), kSmallestNormal));
      const V pull = s * (finite_power(power) - mixed) * (of_student * kLn2);
      const V log_ratio_of_teacher = (finite_power(teacher_power) - mixed) * kLn2 - row.log_of_sums;
      return {0.0F, pull + t * log_ratio_of_teacher * of_teacher, pull};
    }
  }

  template <DivergenceKind kKind, typename V>
  [[nodiscard]] ONEPASS_INLINE ClassTerms<V> careful_terms(const ClassPair<V>& pair) const {
    const auto& [power, teacher_power, s, t, r] = pair;
    const V square = r * r;
    const auto is_near = square < 1.0F / 16;
    const V high_terms = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720));
    const V bend = square * (0.5F + r * (1.0F / 6 + r * high_terms)) * s;  // s (e^r - 1 - r)
    const V excess = select(is_near, s * r + bend, t - s);
    if constexpr (kKind == DivergenceKind::kForward) {
      const V far = select(t == 0.0F, 0.0F, t * r) - excess;
      return {excess, select(is_near, r * excess - bend, far), -excess};
    } else if constexpr (kKind == DivergenceKind::kReverse) {
      const V pull = select(s == 0.0F, 0.0F, -s * r);
      return {excess, select(is_near, bend, excess + pull), pull};
    } else if constexpr (kKind == DivergenceKind::kEven) {
      return even_terms(s, t, r);
    } else {
      const V inverse_m =
          fast_reciprocal(at_least(t * of_teacher + s * of_student, kSmallestNormal));
      const BesideMixture<V> teacher(t, excess * of_student, inverse_m);
      const BesideMixture<V> student(s, excess * -of_teacher, inverse_m);
      return {excess, teacher.term * of_teacher + student.term * of_student,
              s * student.log_ratio * of_student};
    }
  }
};

}  // namespace onepass::losses
