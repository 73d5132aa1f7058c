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
  float overlap;  // the sum of the geometric means of the two models' exponentials
  float unused;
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

  // A reverse KL that is infinite stays so whatever the student does.
  [[nodiscard]] ONEPASS_INLINE static bool has_no_gradient(const Second& sums) {
    return sums.pull == kInfinity;
  }

  // What the stored gradient is a multiple of, unless the tile has factors.
  [[nodiscard]] ONEPASS_INLINE float unit(const Second& sums) const {
    return options.has_roomy_units ? roomy_unit(2 * sums.pull_size + on_labels()) : 1;
  }

  // The passes.

  template <typename Share>
  [[nodiscard]] ONEPASS_TEAM_CODE First find_first(const Share& share) const {
    using V = Share::V;
    const std::array<float, 2> maxima = find_maxima<2>(share);
    V student_sum = 0.0F;
    V teacher_sum = 0.0F;
    V overlap = 0.0F;
    share.for_each([&](int offset) {
      const auto root_of = [&](Side side, const Levels& levels) {
        return fast_exp2((share.load(side, offset) - maxima[side]) * (levels.rate() / 2));
      };
      const V student_root = root_of(kStudent, tile.student_levels);
      const V teacher_root = root_of(kTeacher, tile.teacher_levels);
      student_sum += student_root * student_root;
      teacher_sum += teacher_root * teacher_root;
      overlap += student_root * teacher_root;
    });
    First found{.student = {maxima[kStudent], share.total(student_sum)},
                .teacher = {maxima[kTeacher], share.total(teacher_sum)},
                .others_sum = 0,
                .target_level = 0,
                .overlap = share.total(overlap),
                .unused = 0};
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
               0,
               0};
    const auto overlap_of = [&](const First& part) {
      const float of_student = (part.student.max - both.student.max) * tile.student_levels.rate();
      const float of_teacher = (part.teacher.max - both.teacher.max) * tile.teacher_levels.rate();
      return part.overlap * fast_exp2((of_student + of_teacher) / 2);
    };
    both.overlap = overlap_of(a) + overlap_of(b);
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
    if (options.mixture.is_forward()) {
      return sum_kind<DivergenceKind::kForward>(share, row);
    }
    if (options.mixture.is_even() && !is_far(row)) {
      return sum_formula<DivergenceKind::kEven, false, Pulls::kHeld>(share, row);
    }
    return options.mixture.is_reverse() ? sum_kind<DivergenceKind::kReverse>(share, row)
                                        : sum_kind<DivergenceKind::kMixed>(share, row);
  }

  // A forward KL's pulls sum to 0, but for a rounding of about 3e-7. Their sizes sum to twice the
  // distance or more, so past this bound it is small beside the gradient's own rounding.
  [[nodiscard]] ONEPASS_INLINE bool needs_no_second_for_gradient(const First& row) const {
    constexpr float kLeastDistance = 1.0F / 2048;
    return options.mixture.is_forward() && tile.gradient.dtype == DType::kBFloat16 &&
           distance(row) > kLeastDistance;
  }

  template <typename Share>
  [[nodiscard]] ONEPASS_TEAM_CODE Second find_second_and_write_gradient(const Share& share,
                                                                        const First& row) const {
    return sum_kind<DivergenceKind::kForward, Pulls::kWritten>(share, row);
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
    if (has_no_gradient(sums)) {
      share.write([](int) { return V(0.0F); });
      return;
    }
    const float factor = factor_of(share.segment, sums);
    share.write([&](int offset) {
      return (share.load(kTeacher, offset) - share.load(kStudent, offset) * sums.pull) * factor;
    });
  }

  // One class at a time.

  [[nodiscard]] ONEPASS_INLINE RowScales scales_of(const First& row) const {
    return {row.student.max,
            row.teacher.max,
            fast_reciprocal(row.student.sum),
            fast_reciprocal(row.teacher.sum),
            fmaf(row.teacher.max, relative_gain(), -row.student.max),
            kLn2 * fast_log2(row.teacher.sum / row.student.sum),
            options.on_cross_entropy != 0
                ? on_labels() / (row.others_sum + fast_exp2(target_power(row)))
                : 0,
            row.others_sum};
  }

  [[nodiscard]] ONEPASS_INLINE float relative_gain() const {
    return tile.teacher_levels.gain() / tile.student_levels.gain();
  }

  // `gain` is relative_gain(), whose division is too slow to repeat.
  template <typename V>
  [[nodiscard]] ONEPASS_INLINE ClassPair<V> pair_of(V level, V teacher_level, const RowScales& row,
                                                    float gain) const {
    const V power = (level - row.student_max) * tile.student_levels.rate();
    const V teacher_power = (teacher_level - row.teacher_max) * tile.teacher_levels.rate();
    // Logits are subtracted before anything rounds them, which is exact for two that are near.
    const V gap = teacher_level * gain - level;
    return {power, teacher_power, fast_exp2(power) * row.per_student_sum,
            fast_exp2(teacher_power) * row.per_teacher_sum,
            (gap - row.gap_of_maxima) * tile.student_levels.gain() - row.log_of_sums};
  }

  [[nodiscard]] ONEPASS_INLINE bool bends_pulls() const {
    return options.on_cross_entropy != 0 || tile.student_levels.is_capped();
  }

  // Puts the cross-entropy and the cap's slope into the two factors of a class's gradient.
  // `is_target()` is called only if there are labels.
  template <typename V, typename IsTarget>
  ONEPASS_TEAM_CODE void bend(V level, const RowScales& row, const IsTarget& is_target, V& s,
                              V& pull) const {
    const Levels& levels = tile.student_levels;
    if (options.on_cross_entropy != 0) {
      const V other = fast_exp2((level - row.student_max) * levels.untempered_rate());
      pull += select(is_target(), -row.others_sum, other) * row.on_label;
    }
    if (levels.is_capped()) {
      const V slope = levels.cap_slope(level);
      s = s * slope;
      pull = pull * slope;
    }
  }

  // Its offset in the segment, or else -1.
  [[nodiscard]] ONEPASS_INLINE int locate_target(Segment segment) const {
    const int64_t target = tile.labels.target(tile.token(tile.row(segment)));
    const int64_t start = tile.first_class + segment.start;
    return target >= start && target < start + segment.length ? static_cast<int>(target - start)
                                                              : -1;
  }

 private:
  // What the second pass does with them.
  enum class Pulls : uint8_t { kHeld, kWritten };

  // The squared Hellinger distance between the two models.
  [[nodiscard]] ONEPASS_INLINE static float distance(const First& row) {
    return 1 - row.overlap * fast_reciprocal(fast_square_root(row.student.sum * row.teacher.sum));
  }

  // A divergence is about four times the distance, times its curvature, or more. Past this bound,
  // the usual terms' rounding is 1e-5 of their sum.
  [[nodiscard]] ONEPASS_INLINE bool is_far(const First& row) const {
    constexpr float kLeastDistance = 1.0F / 128;
    return distance(row) * options.mixture.curvature() > kLeastDistance;
  }

  template <DivergenceKind kKind, Pulls kPulls = Pulls::kHeld, typename Share>
  [[nodiscard]] ONEPASS_TEAM_CODE Second sum_kind(const Share& share, const First& row) const {
    return is_far(row) ? sum_formula<kKind, true, kPulls>(share, row)
                       : sum_formula<kKind, false, kPulls>(share, row);
  }

  template <DivergenceKind kKind, bool kIsFar, Pulls kPulls, typename Share>
  [[nodiscard]] ONEPASS_TEAM_CODE Second sum_formula(const Share& share, const First& row) const {
    const bool has_more = options.has_roomy_units || options.finds_entropy || bends_pulls();
    return has_more ? sum_terms<kKind, kIsFar, kPulls, true>(share, row)
                    : sum_terms<kKind, kIsFar, kPulls, false>(share, row);
  }

  template <DivergenceKind kKind, bool kIsFar, Pulls kPulls, bool kHasMore, typename Share>
  [[nodiscard]] ONEPASS_TEAM_CODE Second sum_terms(const Share& share, const First& row) const {
    using V = Share::V;
    const RowScales scales = scales_of(row);
    const float gain = relative_gain();
    const int target = kHasMore && options.on_cross_entropy != 0 ? locate_target(share.segment) : 0;

    ClassTerms<V> sums{0.0F, 0.0F, 0.0F};
    V pull_size = 0.0F;
    V mean_power = 0.0F;
    struct Factors {
      V s, pull;
    };
    const auto add_terms = [&](int offset) {
      const V level = share.load(kStudent, offset);
      const ClassPair<V> pair = pair_of(level, share.load(kTeacher, offset), scales, gain);
      auto [excess, loss, pull] = kIsFar ? options.mixture.usual_terms<kKind>(pair, scales)
                                         : options.mixture.careful_terms<kKind>(pair);
      if constexpr (!kIsFar) {
        sums.excess += excess;
      }
      sums.loss += loss;
      sums.pull += pull;
      V s = pair.s;
      if constexpr (kHasMore) {
        pull_size += at_least(pull, -pull);
        mean_power += s * finite_power(pair.power);
        const auto is_target = [&] { return V::numbers() == static_cast<float>(target - offset); };
        bend(level, scales, is_target, s, pull);
      }
      return Factors{s, pull};
    };
    if constexpr (kPulls == Pulls::kWritten) {
      const float factor = factor_of(share.segment, {});
      share.template write_as<BFloat16>(
          [&](int offset) { return add_terms(offset).pull * factor; });
    } else {
      const bool writes = tile.written(share.segment) > 0;
      share.for_each([&](int offset) {
        const auto [s, pull] = add_terms(offset);
        if (writes) {
          share.store(kStudent, offset, s);
          share.store(kTeacher, offset, pull);
        }
      });
    }
    return {kIsFar ? 0 : share.total(sums.excess),
            share.total(sums.loss),
            share.total(sums.pull),
            kHasMore ? share.total(pull_size) : 0,
            kHasMore ? share.total(mean_power) : 0,
            {}};
  }

  [[nodiscard]] ONEPASS_INLINE float factor_of(Segment segment, const Second& sums) const {
    return tile.factors != nullptr ? tile.factors[tile.row(segment)] : 1 / unit(sums);
  }

  // The gradient is by the tempered logits.
  [[nodiscard]] ONEPASS_INLINE float on_labels() const {
    return options.on_cross_entropy * options.temperature;
  }

  [[nodiscard]] ONEPASS_INLINE float target_power(const First& row) const {
    return (row.target_level - row.student.max) * tile.student_levels.untempered_rate();
  }
};

}  // namespace onepass::losses
