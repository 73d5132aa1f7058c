// The programs of rows.h that read one model's logits.
#pragma once

#include <cstdint>

#include "onepass/distillation/rows.h"

namespace onepass::losses {

struct alignas(16) RowSoftmaxSums : SoftmaxSums {
  float unused[2];
};

// A softmax's sums. Its gradient is that of the sum.
struct SoftmaxProgram {
  using First = RowSoftmaxSums;
  using Second = NoSums;
  static constexpr int kSides = 1;

  RowTile tile;
  First* first;
  Second* second = nullptr;

  template <typename Share>
  [[nodiscard]] ONEPASS_TEAM_CODE First find_first(const Share& share) const {
    const float max = find_maxima<1>(share)[0];
    typename Share::V sum = 0.0F;
    share.for_each([&](int offset) {
      sum += fast_exp2((share.load(kStudent, offset) - max) * tile.student_levels.rate());
    });
    return {{max, share.total(sum)}, {}};
  }

  [[nodiscard]] ONEPASS_INLINE First merged(const First& a, const First& b) const {
    return {merge(a, b, tile.student_levels.rate()), {}};
  }

  template <typename Share>
  ONEPASS_TEAM_CODE void write_gradient(const Share& share, const First& row,
                                        const Second& /*sums*/) const {
    using V = Share::V;
    const Levels& levels = tile.student_levels;
    const float factor = tile.factors != nullptr ? tile.factors[tile.row(share.segment)] : 1;
    share.write([&](int offset) {
      const V level = share.load(kStudent, offset);
      const V slope = fast_exp2((level - row.max) * levels.rate()) * factor;
      return levels.is_capped() ? slope * levels.cap_slope(level) : slope;
    });
  }
};

struct alignas(16) RowStatistics {
  int64_t likeliest;  // the first class at the maximum
  SoftmaxSums softmax;
  float exp_moment;  // the sum of power * 2^power
  float square_sum;  // of 2^power
  float level_sum;
  float unused;
};

// What trainers log about a softmax. It has no gradient.
struct StatisticsProgram {
  using First = RowStatistics;
  using Second = NoSums;
  static constexpr int kSides = 1;

  RowTile tile;
  First* first;
  Second* second = nullptr;

  template <typename Share>
  [[nodiscard]] ONEPASS_TEAM_CODE First find_first(const Share& share) const {
    using V = Share::V;
    const float max = find_maxima<1>(share)[0];
    const auto length = static_cast<float>(share.segment.length);
    V sum = 0.0F;
    V moment = 0.0F;
    V squares = 0.0F;
    V levels = 0.0F;
    V lead = -length;  // the likeliest one's offset, negated so that the first is the largest
    share.for_each([&](int offset) {
      const V level = share.load(kStudent, offset);
      const V power = (level - max) * tile.student_levels.rate();
      const V exponential = fast_exp2(power);
      const V offsets = V::numbers() + static_cast<float>(offset);
      sum += exponential;
      moment += exponential * finite_power(power);
      squares += exponential * exponential;
      levels += select(offsets < length, level, 0.0F);
      lead = select(level == max, at_least(lead, -offsets), lead);
    });
    return {tile.first_class + share.segment.start - static_cast<int>(share.largest(lead)),
            {max, share.total(sum)},
            share.total(moment),
            share.total(squares),
            share.total(levels),
            0};
  }

  [[nodiscard]] ONEPASS_INLINE First merged(const First& a, const First& b) const {
    const float rate = tile.student_levels.rate();
    const bool leads = a.softmax.max > b.softmax.max ||
                       (a.softmax.max == b.softmax.max && a.likeliest < b.likeliest);
    First both{leads ? a.likeliest : b.likeliest, merge(a.softmax, b.softmax, rate), 0, 0, 0, 0};
    const auto add = [&](const First& part) {
      const float power = (part.softmax.max - both.softmax.max) * rate;
      const float fading = fast_exp2(power);
      both.exp_moment += (part.exp_moment + part.softmax.sum * finite_power(power)) * fading;
      both.square_sum += part.square_sum * fading * fading;
      both.level_sum += part.level_sum;
    };
    add(a);
    add(b);
    return both;
  }

  template <typename Share>
  ONEPASS_TEAM_CODE void write_gradient(const Share& /*share*/, const First& /*row*/,
                                        const Second& /*sums*/) const {}
};

}  // namespace onepass::losses
