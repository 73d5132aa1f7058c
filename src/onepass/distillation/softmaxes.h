// What a divergence's first pass finds in a student's row and a teacher's, and what follows from
// it.
#pragma once

#include "onepass/core/scalar_math.h"
#include "onepass/distillation/levels.h"

namespace onepass::losses {

struct alignas(16) Softmaxes {
  SoftmaxSums student, teacher;
  // For the cross-entropy, which has no temperature. As in RowSummary, the sum leaves the target
  // out.
  float others_sum, target_level;
  float overlap;  // the sum of the geometric means of the two models' exponentials
  // The sum of the student's exponentials, each times the teacher's power less the student's. It is
  // 0 unless a reverse KL needs it.
  float gap_moment;

  // For two with the same maxima.
  ONEPASS_INLINE friend Softmaxes operator+(Softmaxes a, const Softmaxes& b) {
    a.student.sum += b.student.sum;
    a.teacher.sum += b.teacher.sum;
    a.others_sum += b.others_sum;
    a.target_level += b.target_level;
    a.overlap += b.overlap;
    a.gap_moment += b.gap_moment;
    return a;
  }

  // The rest are for a whole row, and are off by a rounding of about 3e-7.

  // The sum of sqrt(s t).
  [[nodiscard]] ONEPASS_INLINE float affinity() const {
    return overlap * fast_reciprocal(fast_square_root(student.sum * teacher.sum));
  }

  // The squared Hellinger distance between the two models.
  [[nodiscard]] ONEPASS_INLINE float distance() const { return 1 - affinity(); }

  [[nodiscard]] ONEPASS_INLINE float reverse_kl() const {
    const float per_sum = fast_reciprocal(student.sum);
    return kLn2 * (fast_log2(teacher.sum * per_sum) - gap_moment * per_sum);
  }

  // How much r = ln(t / s) varies under s: ln mean exp(r / 2) - mean r / 2, times the affinity.
  // Unlike the distance, it is small if r differs only in classes that the student rules out.
  [[nodiscard]] ONEPASS_INLINE float spread() const {
    return affinity() * (kLn2 * fast_log2(affinity()) + reverse_kl() / 2);
  }
};

}  // namespace onepass::losses
