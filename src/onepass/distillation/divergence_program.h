// The divergence between a student's row and a teacher's, as a program of rows.h.
#pragma once

#include <cmath>
#include <cstdint>

#include "onepass/distillation/divergence_terms.h"
#include "onepass/distillation/rows.h"

namespace onepass::losses {

struct alignas(16) Softmaxes {
  SoftmaxSums student, teacher;
  // For the cross-entropy, which has no temperature. As in RowSummary, the sum leaves the target
  // out.
  float others_sum, target_level;
  float unused[2];
};

// Sums of ClassTerms.
struct alignas(16) DivergenceSums {
  float excess, loss, pull;
  float pull_size;  // of the pulls' absolute values
  float mean_power;
  float unused[3];
};

struct DivergenceOptions {
  Mixture mixture;
  float on_cross_entropy = 0;
  float temperature = 1;
  bool finds_entropy = false;
  bool has_roomy_units = false;  // for a gradient that is stored in float16
};

struct DivergenceProgram {
  using First = Softmaxes;
  using Second = DivergenceSums;
  static constexpr int kSides = 2;

  RowTile tile;
  First* first;
  Second* second;
  DivergenceOptions options;

  // A row's results.

  // The rounding of the two softmaxes' sums shifts every log-ratio alike. The excess measures that.
  [[nodiscard]] ONEPASS_INLINE float divergence(const Second& sums) const {
    return at_least(sums.loss - options.mixture.curvature() / 2 * sums.excess * sums.excess, 0.0F);
  }

  [[nodiscard]] ONEPASS_INLINE float cross_entropy(const First& row) const {
    const float power = target_power(row);
    return power > -1 ? log1pf(row.others_sum / fast_exp2(power))
                      : logf(row.others_sum + fast_exp2(power)) - power * kLn2;
  }

  [[nodiscard]] ONEPASS_INLINE static float entropy(const First& row, const Second& sums) {
    return logf(row.student.sum) - sums.mean_power * kLn2;
  }

  // What the stored gradient is a multiple of, unless the tile has factors.
  [[nodiscard]] ONEPASS_INLINE float unit(const Second& sums) const {
    return options.has_roomy_units ? roomy_unit(2 * sums.pull_size + on_labels()) : 1;
  }

  // The passes.

  template <typename Share>
  [[nodiscard]] ONEPASS_TEAM_CODE First find_first(const Share& share) const {
    using V = Share::V;
    const auto [student, teacher] = find_softmaxes<2>(share, tile);
    First found{student, teacher, 0, 0, {}};
    if (options.on_cross_entropy != 0) {
      const int target = locate_target(share.segment);
      const float rate = tile.student_levels.untempered_rate();
      V others = 0.0F;
      V target_level = 0.0F;
      share.for_each([&](int offset) {
        const V level = share.load(kStudent, offset);
        const auto is_target = V::numbers() == static_cast<float>(target - offset);
        others += select(is_target, 0.0F, fast_exp2((level - found.student.max) * rate));
        target_level += select(is_target, level, 0.0F);
      });
      found.others_sum = share.total(others);
      found.target_level = share.total(target_level);
    }
    return found;
  }

  [[nodiscard]] ONEPASS_INLINE First merged(const First& a, const First& b) const {
    First both{merge(a.student, b.student, tile.student_levels.rate()),
               merge(a.teacher, b.teacher, tile.teacher_levels.rate()),
               0,
               0,
               {}};
    if (options.on_cross_entropy != 0) {
      both.others_sum = merge(SoftmaxSums{a.student.max, a.others_sum},
                              {b.student.max, b.others_sum}, tile.student_levels.untempered_rate())
                            .sum;
      both.target_level = a.target_level + b.target_level;
    }
    return both;
  }

  // For write_gradient, it leaves s in place of the student's levels, and the pulls in place of the
  // teacher's.
  template <typename Share>
  [[nodiscard]] ONEPASS_TEAM_CODE Second find_second(const Share& share, const First& row) const {
    const bool has_more = options.has_roomy_units || options.finds_entropy ||
                          options.on_cross_entropy != 0 || tile.student_levels.is_capped();
    return has_more ? sum_any_kind<true>(share, row) : sum_any_kind<false>(share, row);
  }

  [[nodiscard]] ONEPASS_INLINE static Second merged(const Second& a, const Second& b) {
    return {a.excess + b.excess,
            a.loss + b.loss,
            a.pull + b.pull,
            a.pull_size + b.pull_size,
            a.mean_power + b.mean_power,
            {}};
  }

  template <typename Share>
  ONEPASS_TEAM_CODE void write_gradient(const Share& share, const First& /*row*/,
                                        const Second& sums) const {
    using V = Share::V;
    // A reverse KL that is infinite stays so whatever the student does.
    if (sums.pull == kInfinity) {
      share.write([](int) { return V(0.0F); });
      return;
    }
    const float factor =
        tile.factors != nullptr ? tile.factors[tile.row(share.segment)] : 1 / unit(sums);
    share.write([&](int offset) {
      return (share.load(kTeacher, offset) - share.load(kStudent, offset) * sums.pull) * factor;
    });
  }

 private:
  template <bool kHasMore, typename Share>
  [[nodiscard]] ONEPASS_TEAM_CODE Second sum_any_kind(const Share& share, const First& row) const {
    if (options.mixture.is_forward()) {
      return sum_terms<DivergenceKind::kForward, kHasMore>(share, row);
    }
    return options.mixture.is_reverse() ? sum_terms<DivergenceKind::kReverse, kHasMore>(share, row)
                                        : sum_terms<DivergenceKind::kMixed, kHasMore>(share, row);
  }

  template <DivergenceKind kKind, bool kHasMore, typename Share>
  [[nodiscard]] ONEPASS_TEAM_CODE Second sum_terms(const Share& share, const First& row) const {
    using V = Share::V;
    const Levels& levels = tile.student_levels;
    const float student_rate = levels.rate();
    const float teacher_rate = tile.teacher_levels.rate();
    const float per_student_sum = fast_reciprocal(row.student.sum);
    const float per_teacher_sum = fast_reciprocal(row.teacher.sum);
    // Logits are subtracted before anything rounds them, which is exact for two that are near.
    const float relative_gain = tile.teacher_levels.gain() / levels.gain();
    const float gap_of_maxima = fmaf(row.teacher.max, relative_gain, -row.student.max);
    const float log_of_sums = kLn2 * fast_log2(row.teacher.sum / row.student.sum);

    const bool has_labels = kHasMore && options.on_cross_entropy != 0;
    const int target = has_labels ? locate_target(share.segment) : 0;
    const float on_label =
        has_labels ? on_labels() / (row.others_sum + fast_exp2(target_power(row))) : 0;
    const bool writes = tile.written(share.segment) > 0;

    ClassTerms<V> sums{0.0F, 0.0F, 0.0F};
    V pull_size = 0.0F;
    V mean_power = 0.0F;
    share.for_each([&](int offset) {
      const V level = share.load(kStudent, offset);
      const V teacher_level = share.load(kTeacher, offset);
      const V power = (level - row.student.max) * student_rate;
      V s = fast_exp2(power) * per_student_sum;
      const V t = fast_exp2((teacher_level - row.teacher.max) * teacher_rate) * per_teacher_sum;
      const V gap = teacher_level * relative_gain - level;
      auto [excess, loss, pull] =
          options.mixture.terms<kKind>(s, t, (gap - gap_of_maxima) * levels.gain() - log_of_sums);
      sums.excess += excess;
      sums.loss += loss;
      sums.pull += pull;
      if constexpr (kHasMore) {
        pull_size += at_least(pull, -pull);
        mean_power += s * finite_power(power);
        if (has_labels) {
          const V other = fast_exp2((level - row.student.max) * levels.untempered_rate());
          const auto is_target = V::numbers() == static_cast<float>(target - offset);
          pull += select(is_target, -row.others_sum, other) * on_label;
        }
        if (levels.is_capped()) {
          const V slope = levels.cap_slope(level);
          s = s * slope;
          pull = pull * slope;
        }
      }
      if (writes) {
        share.store(kStudent, offset, s);
        share.store(kTeacher, offset, pull);
      }
    });
    return {share.total(sums.excess),
            share.total(sums.loss),
            share.total(sums.pull),
            kHasMore ? share.total(pull_size) : 0,
            kHasMore ? share.total(mean_power) : 0,
            {}};
  }

  // The gradient is by the tempered logits.
  [[nodiscard]] ONEPASS_INLINE float on_labels() const {
    return options.on_cross_entropy * options.temperature;
  }

  [[nodiscard]] ONEPASS_INLINE float target_power(const First& row) const {
    return (row.target_level - row.student.max) * tile.student_levels.untempered_rate();
  }

  // Its offset in the segment, or else -1.
  [[nodiscard]] ONEPASS_INLINE int locate_target(Segment segment) const {
    const int64_t target = tile.labels.target(tile.token(tile.row(segment)));
    const int64_t start = tile.first_class + segment.start;
    return target >= start && target < start + segment.length ? static_cast<int>(target - start)
                                                              : -1;
  }
};

}  // namespace onepass::losses
