// What one class adds to a divergence, and to its gradient. docs/distillation.md has the formulas.
//
// Written as usual, the terms have both signs and nearly cancel for a student near its teacher.
// Here each has t - s taken off, which sums to 0. That leaves terms that are never negative, and
// where t is near s they come from series in the log-ratio, with no subtraction of probabilities.
// A row that is far from its teacher has no need of that, and takes the usual terms, which are
// shorter.
#pragma once

#include <array>
#include <cstddef>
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
    log_ratio = select(is_near, x + bend, fast_log2(p * inverse_m + kSmallestNormal) * kLn2);
    term = select(is_near, p * bend + p_less_m * x, p * log_ratio - p_less_m);
  }
};

// By the mixture's weights. kEven has equal ones, as in Jensen-Shannon itself, and kLopsided has
// one below a tenth.
enum class DivergenceKind : uint8_t { kForward, kReverse, kEven, kUneven, kLopsided };

// The coefficients of a polynomial's even and odd powers, from the lowest.
template <size_t kEvenTerms, size_t kOddTerms>
struct Series {
  std::array<float, kEvenTerms> even;
  std::array<float, kOddTerms> odd;

  template <bool kHasOdd, typename V>
  [[nodiscard]] ONEPASS_INLINE V at(V x, V square) const {
    return kHasOdd ? in_square(even, square) + x * in_square(odd, square) : in_square(even, square);
  }

 private:
  template <size_t kCount, typename V>
  ONEPASS_INLINE static V in_square(const std::array<float, kCount>& coefficients, V square) {
    V sum = coefficients.back();
    ONEPASS_UNROLL
    for (size_t done = 1; done < kCount; ++done) {
      sum = sum * square + coefficients[kCount - 1 - done];
    }
    return sum;
  }
};

// With r = ln(t / s), K(r) = ln(m / s) generates the cumulants of a coin that falls on the teacher
// with its weight. So they give the series in r of a class's pull over s, and of its loss over m.
struct MixtureSeries {
  Series<3, 3> pull;  // -(1 - beta) K, less its first term, over r^2
  Series<4, 3> loss;  // r K' - K, over r^2
  float pull_slope;   // the coefficient of that first term

  static MixtureSeries of(double beta) {
    const double k2 = beta * (1 - beta);
    const double k3 = k2 * (1 - 2 * beta);
    const double k4 = k2 * (1 - 6 * k2);
    const double k5 = k3 * (1 - 12 * k2);
    const double k6 = k2 * (1 + k2 * (-30 + 120 * k2));
    const double k7 = k3 * (1 + k2 * (-60 + 360 * k2));
    const double k8 = k2 * (1 + k2 * (-126 + k2 * (1680 - 5040 * k2)));
    const auto floats = [](auto... values) { return std::array{static_cast<float>(values)...}; };
    const double on_pull = beta - 1;
    return {{floats(on_pull * k2 / 2, on_pull * k4 / 24, on_pull * k6 / 720),
             floats(on_pull * k3 / 6, on_pull * k5 / 120, on_pull * k7 / 5040)},
            {floats(k2 / 2, k4 / 8, k6 / 144, k8 / 5760), floats(k3 / 3, k5 / 30, k7 / 840)},
            static_cast<float>(-k2)};
  }
};

// The two weights of the mixture. Each is rounded by itself, since beta may be very near 1.
struct Mixture {
  float of_teacher, of_student;
  DivergenceKind kind;
  MixtureSeries series;  // for kEven and kUneven

  static Mixture of(double beta) {
    using enum DivergenceKind;
    Mixture mixture{static_cast<float>(beta), static_cast<float>(1 - beta), kLopsided, {}};
    if (mixture.of_teacher == 0) {
      mixture.kind = kForward;
    } else if (mixture.of_student == 0) {
      mixture.kind = kReverse;
    } else if (mixture.of_teacher >= 0.1F && mixture.of_student >= 0.1F) {
      mixture.kind = beta == 0.5 ? kEven : kUneven;
      mixture.series = MixtureSeries::of(beta);
    }
    return mixture;
  }

  [[nodiscard]] ONEPASS_INLINE bool is_forward() const { return kind == DivergenceKind::kForward; }
  [[nodiscard]] ONEPASS_INLINE bool is_reverse() const { return kind == DivergenceKind::kReverse; }
  // Near the teacher, the divergence is this times half the log-ratio's variance.
  [[nodiscard]] ONEPASS_INLINE float curvature() const {
    return is_forward() || is_reverse() ? 1 : of_teacher * of_student;
  }

  template <DivergenceKind kKind, typename V>
  [[nodiscard]] ONEPASS_INLINE ClassTerms<V> usual_terms(const ClassPair<V>& pair,
                                                         const RowScales& row) const {
    const auto& [power, teacher_power, s, t, log_ratio] = pair;
    if constexpr (kKind == DivergenceKind::kForward) {
      return {select(t == 0.0F, 0.0F, t * log_ratio), s - t};
    } else if constexpr (kKind == DivergenceKind::kReverse) {
      const V pull = select(s == 0.0F, 0.0F, -s * log_ratio);
      return {pull, pull};
    } else {
      // Where t is far below s, the pulls are nearly a multiple of s, and the gradient is what is
      // left. So the logarithm is that of m / s, which is near 1 there and rounds least.
      constexpr float kMostPower = 46;  // past it, s counts for nothing beside t
      const V power_of_ratio = at_most(
          finite_power(teacher_power) - finite_power(power) - row.log_of_sums * kLog2E, kMostPower);
      const V mixed = fast_log2(fast_exp2(power_of_ratio) * of_teacher + of_student);
      const V pull = s * mixed * (of_student * -kLn2);
      return {pull + t * (power_of_ratio - mixed) * (of_teacher * kLn2), pull};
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
      return {select(is_near, r * excess - bend, far), -excess};
    } else if constexpr (kKind == DivergenceKind::kReverse) {
      const V pull = select(s == 0.0F, 0.0F, -s * r);
      return {select(is_near, bend, t - s + pull), pull};
    } else if constexpr (kKind != DivergenceKind::kLopsided) {
      return balanced_terms<kKind == DivergenceKind::kUneven>(s, t, r);
    } else {
      const V inverse_m = fast_reciprocal(mix(s, t));
      const BesideMixture<V> teacher(t, excess * of_student, inverse_m);
      const BesideMixture<V> student(s, excess * -of_teacher, inverse_m);
      return {teacher.term * of_teacher + student.term * of_student,
              s * student.log_ratio * of_student};
    }
  }

 private:
  // It is never 0. Unlike a bound, the addition costs no instruction.
  template <typename V>
  [[nodiscard]] ONEPASS_INLINE V mix(V s, V t) const {
    return t * of_teacher + (s * of_student + kSmallestNormal);
  }

  // Where neither weight is small, m is near s or t only if they are near each other. So one test
  // of the log-ratio chooses the formulas for both.
  template <bool kIsUneven, typename V>
  [[nodiscard]] ONEPASS_INLINE ClassTerms<V> balanced_terms(V s, V t, V r) const {
    const V square = r * r;
    const auto is_near = square < 1.0F / 4;
    const V m = mix(s, t);
    const V loss = m * square * series.loss.at<kIsUneven>(r, square);
    const V pull_over_s = r * series.pull_slope + square * series.pull.at<kIsUneven>(r, square);

    const V inverse_m = fast_reciprocal(m);
    const auto weighted_log_ratio = [&](V p, float weight) {
      return fast_log2(p * inverse_m + kSmallestNormal) * (weight * kLn2);
    };
    const V pull = s * select(is_near, pull_over_s, weighted_log_ratio(s, of_student));
    return {select(is_near, loss, pull + t * weighted_log_ratio(t, of_teacher)), pull};
  }
};

}  // namespace onepass::losses
