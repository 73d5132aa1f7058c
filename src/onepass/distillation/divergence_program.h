// The divergence between a student's row and a teacher's, as a program of rows.h.
#pragma once

#include <cmath>
#include <cstdint>

#include "onepass/distillation/divergence_terms.h"
#include "onepass/distillation/rows.h"
#include "onepass/distillation/softmaxes.h"

namespace onepass::losses {

// Sums of ClassTerms.
struct alignas(16) DivergenceSums {
  float loss, pull;
  float pull_size;  // of the pulls' absolute values
  float mean_power;

  ONEPASS_INLINE friend DivergenceSums operator+(const DivergenceSums& a, const DivergenceSums& b) {
    return {a.loss + b.loss, a.pull + b.pull, a.pull_size + b.pull_size,
            a.mean_power + b.mean_power};
  }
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

  // The rounding of the two softmaxes' sums shifts every log-ratio alike, which adds to the loss.
  // Only a small loss can tell, and there the two sums give the shift: the sum of t - s.
  [[nodiscard]] ONEPASS_INLINE float divergence(const Second& sums) const {
    constexpr float kSmallLoss = 1.0F / 4096;
    const float curvature = options.mixture.curvature();
    const float shift = sums.loss < kSmallLoss * curvature
                            ? (options.mixture.of_teacher * sums.loss - sums.pull) / curvature
                            : 0;
    return at_least(sums.loss - curvature / 2 * shift * shift, 0.0F);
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
    First found = finds_gap_moment() ? sum_exponentials<true>(share, maxima)
                                     : sum_exponentials<false>(share, maxima);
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

  // The same sums against maxima that are at least their own.
  [[nodiscard]] ONEPASS_INLINE First raised_to(First part, float student_max,
                                               float teacher_max) const {
    const Levels& levels = tile.student_levels;
    const float power = (part.student.max - student_max) * levels.rate();
    const float teacher_power = (part.teacher.max - teacher_max) * tile.teacher_levels.rate();
    if (options.on_cross_entropy != 0) {
      part.others_sum *= part.student.fading_to(student_max, levels.untempered_rate());
    }
    const float fading = fast_exp2(power);
    // Equal models must get equal sums. A compiler could fuse only one's product into its addition.
    part.student = {student_max, fmaf(part.student.sum, fading, 0)};
    part.teacher = {teacher_max, fmaf(part.teacher.sum, fast_exp2(teacher_power), 0)};
    part.overlap *= fast_exp2((power + teacher_power) / 2);
    part.gap_moment = part.student.sum > 0 && finds_gap_moment()
                          ? part.gap_moment * fading + part.student.sum * (teacher_power - power)
                          : 0;
    return part;
  }

  [[nodiscard]] ONEPASS_INLINE First merged(const First& a, const First& b) const {
    const float student_max = at_least(a.student.max, b.student.max);
    const float teacher_max = at_least(a.teacher.max, b.teacher.max);
    return raised_to(a, student_max, teacher_max) + raised_to(b, student_max, teacher_max);
  }

  // For write_gradient, it leaves s in place of the student's levels, and the pulls in place of the
  // teacher's.
  template <typename Share>
  [[nodiscard]] ONEPASS_TEAM_CODE Second find_second(const Share& share, const First& row) const {
    using enum DivergenceKind;
    const DivergenceKind kind = options.mixture.kind;
    if (kind == kForward) {
      return sum_kind<kForward>(share, row);
    }
    if (kind == kReverse) {
      return sum_kind<kReverse>(share, row);
    }
    if (kind == kLopsided || is_far(row)) {  // all mixtures have the same usual terms
      return sum_kind<kLopsided>(share, row);
    }
    return kind == kEven ? sum_formula<kEven, false, Pulls::kHeld>(share, row)
                         : sum_formula<kUneven, false, Pulls::kHeld>(share, row);
  }

  // The same sums at any distance from the teacher. It leaves the share as it is.
  template <typename Share>
  [[nodiscard]] ONEPASS_TEAM_CODE Second find_careful_sums(const Share& share,
                                                           const First& row) const {
    switch (options.mixture.kind) {
      using enum DivergenceKind;
      case kForward:
        return sum_formula<kForward, false, Pulls::kDropped>(share, row);
      case kReverse:
        return sum_formula<kReverse, false, Pulls::kDropped>(share, row);
      case kEven:
        return sum_formula<kEven, false, Pulls::kDropped>(share, row);
      case kUneven:
        return sum_formula<kUneven, false, Pulls::kDropped>(share, row);
      default:
        return sum_formula<kLopsided, false, Pulls::kDropped>(share, row);
    }
  }

  // The first pass gives the sum of a KL's pulls, but for a rounding of about 3e-7. That is small
  // beside a bfloat16 gradient's own rounding, if the gradient is not small.
  [[nodiscard]] ONEPASS_INLINE bool needs_no_second_for_gradient(const First& row) const {
    constexpr float kLeastSize = 1.0F / 2048;
    if (finds_gap_moment()) {
      // The gradient's sizes sum to about the spread's square over the distance, or more.
      const float spread = row.spread();
      return is_finite(spread) && spread > kLeastSize &&
             spread * spread > kLeastSize * row.distance();
    }
    // A forward KL's sizes sum to twice the distance or more.
    return options.mixture.is_forward() && writes_all_in_bfloat16() && row.distance() > kLeastSize;
  }

  template <typename Share>
  [[nodiscard]] ONEPASS_TEAM_CODE Second find_second_and_write_gradient(const Share& share,
                                                                        const First& row) const {
    return options.mixture.is_forward()
               ? sum_kind<DivergenceKind::kForward, Pulls::kWritten>(share, row)
               : sum_kind<DivergenceKind::kReverse, Pulls::kWritten>(share, row);
  }

  [[nodiscard]] ONEPASS_INLINE static Second merged(const Second& a, const Second& b) {
    return a + b;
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
  enum class Pulls : uint8_t { kHeld, kWritten, kDropped };

  [[nodiscard]] ONEPASS_INLINE bool writes_all_in_bfloat16() const {
    return tile.gradient.dtype == DType::kBFloat16 && tile.gradient.columns == tile.student.columns;
  }
  [[nodiscard]] ONEPASS_INLINE bool finds_gap_moment() const {
    return options.mixture.is_reverse() && writes_all_in_bfloat16();
  }

  template <bool kFindsGapMoment, typename Share>
  [[nodiscard]] ONEPASS_TEAM_CODE First sum_exponentials(const Share& share,
                                                         const std::array<float, 2>& maxima) const {
    using V = Share::V;
    V student_sum = 0.0F;
    V teacher_sum = 0.0F;
    V overlap = 0.0F;
    V half_moment = 0.0F;
    share.for_each([&](int offset) {
      const auto half_power_of = [&](Side side, const Levels& levels) {
        return (share.load(side, offset) - maxima[side]) * (levels.rate() / 2);
      };
      const V student_half = half_power_of(kStudent, tile.student_levels);
      const V teacher_half = half_power_of(kTeacher, tile.teacher_levels);
      const V student_root = fast_exp2(student_half);
      const V teacher_root = fast_exp2(teacher_half);
      student_sum += student_root * student_root;
      teacher_sum += teacher_root * teacher_root;
      overlap += student_root * teacher_root;
      if constexpr (kFindsGapMoment) {
        const V weighted_gap = student_root * (teacher_half - student_half);
        half_moment =
            select(student_root == 0.0F, half_moment, half_moment + student_root * weighted_gap);
      }
    });
    return {.student = {maxima[kStudent], share.total(student_sum)},
            .teacher = {maxima[kTeacher], share.total(teacher_sum)},
            .others_sum = 0,
            .target_level = 0,
            .overlap = share.total(overlap),
            .gap_moment = kFindsGapMoment ? 2 * share.total(half_moment) : 0};
  }

  // A divergence is about four times the distance, times its curvature, or more. Past this bound,
  // the usual terms' rounding is 1e-5 of their sum.
  [[nodiscard]] ONEPASS_INLINE bool is_far(const First& row) const {
    constexpr float kLeastDistance = 1.0F / 128;
    return row.distance() * options.mixture.curvature() > kLeastDistance;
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
    constexpr bool kIsReverse = kKind == DivergenceKind::kReverse;
    // A row that is written here is too far from its teacher for the sums' rounding to matter.
    constexpr bool kSumsPulls = kPulls != Pulls::kWritten;
    const RowScales scales = scales_of(row);
    const float gain = relative_gain();
    const int target = kHasMore && options.on_cross_entropy != 0 ? locate_target(share.segment) : 0;

    ClassTerms<V> sums{0.0F, 0.0F};
    V pull_size = 0.0F;
    V mean_power = 0.0F;
    struct Factors {
      V s, pull;
    };
    const auto add_terms = [&](int offset) {
      const V level = share.load(kStudent, offset);
      const ClassPair<V> pair = pair_of(level, share.load(kTeacher, offset), scales, gain);
      auto [loss, pull] = kIsFar ? options.mixture.usual_terms<kKind>(pair, scales)
                                 : options.mixture.careful_terms<kKind>(pair);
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
      const float pulls = kIsReverse ? row.reverse_kl() : 0;
      share.template write_as<BFloat16>([&](int offset) {
        const auto [s, pull] = add_terms(offset);
        return (kIsReverse ? pull - s * pulls : pull) * factor;
      });
    } else if constexpr (kPulls == Pulls::kDropped) {
      share.for_each(add_terms);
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
    const float loss = share.total(sums.loss);
    const float pulls_in_theory = kIsReverse ? loss : 0;
    return {loss, kSumsPulls ? share.total(sums.pull) : pulls_in_theory,
            kHasMore ? share.total(pull_size) : 0, kHasMore ? share.total(mean_power) : 0};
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
