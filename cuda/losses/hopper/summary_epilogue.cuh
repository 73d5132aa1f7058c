// The epilogue that summarizes each row of a tile, and can store its exponentials.
//
// Powers are measured from the row's origin, as factored_rows.h has them, so the tiles' sums simply
// add up. The maximum that it finds shows afterwards whether the origin was near enough.
#pragma once

#include "losses/hopper/logit_tile.cuh"
#include "onepass/losses/factored_rows.h"

namespace onepass::losses {

// A number for each tile across and each row, with the rows adjacent. Those that the options do not
// need are null.
struct TileSums {
  int rows = 0;
  float* max = nullptr;  // which, like the next two, leaves the target out
  float* exp_sum = nullptr;
  float* exp_moment = nullptr;
  float* weighted_sum = nullptr;
  float* weight_sum = nullptr;

  [[nodiscard]] __device__ int64_t index(int tile, int row) const {
    return int64_t{tile} * rows + row;
  }
};

// Written by the one tile that has the row's target.
struct TargetFindings {
  float level, max_before;
};

struct alignas(8) SummaryRow {
  int target;
  float origin;  // infinite for an ignored row, which is then stored as zeros
};

struct SummaryWork {
  Columns columns;
  const SummaryRow* rows;
  TileSums sums;
  TargetFindings* findings;
};

template <bool kStores, bool kCapped, bool kSmooths, bool kDetailed>
struct SummaryEpilogue : SummaryWork {
  using Row = SummaryRow;

  [[nodiscard]] __device__ Row load(hopper::Place place, int row) const {
    columns.fetch_bias(place);
    return rows[row];
  }

  __device__ __forceinline__ void operator()(hopper::Boxes& boxes, hopper::Place place,
                                             const Row& owned,
                                             const hopper::BoxWriter& writer) const {
    const float rate = columns.transforms->rate;
    // A usual box finds a power in one step, which rounds this. That shows only if it is large.
    constexpr float kLargestShift = 256;
    const float shift = -owned.origin * rate - kHeadroom;
    unsigned unusual = columns.unusual_boxes(
        place, owned.target, fabsf(shift) > kLargestShift && owned.origin != kInfinity);
    Sums<float> own{};
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const Pair shifts = hopper::from_owners(shift, half);
      Sums<Pair> found{{-kLargestFinite, -kLargestFinite}};
      boxes.for_each(half, [&](hopper::Box& values, int box) {
        const int column = place.column + box * cuda::kBoxColumns;
        // In each branch, so that storing some values overlaps finding the others.
        const auto write = [&] {
          if constexpr (kStores) {
            writer.write(hopper::RoundedBox::from_floats(values), place.first_row_of_warp(half),
                         column);
          }
        };
        columns.add_bias(values, box);
        if (unusual % 2 == 0) [[likely]] {
          if constexpr (kCapped && !kSmooths) {
            take_usual_by_gaps(values, rate, shifts, found);
          } else {
            take_usual(values, rate, shifts, found);
          }
          write();
        } else {
          take_any(values, place, half, column, owned, rate, found);
          write();
        }
        unusual /= 2;
      });
      give_to_owners(found, half, own);
    }
    report(own, place);
  }

 private:
  using Pair = hopper::Pair;

  template <typename T>
  struct Sums {
    T max{}, exp_sum{}, exp_moment{}, weighted_sum{};
  };

  // The next three add a box of logits to `found`, and leave what is to be stored.

  __device__ __forceinline__ void take_usual(hopper::Box& values, float rate, const Pair& shifts,
                                             Sums<Pair>& found) const {
    const LogitTransform<true> cap = columns.transforms->capped;
    const float inverse_cap = columns.transforms->inverse_cap;
    hopper::for_each_value(values, [&](float& value, int row, int) {
      value = kCapped ? cap.level_alone(value) : value;
      found.max[row] = at_least(found.max[row], value);
      const float power = fmaf(value, rate, shifts[row]);
      if constexpr (kSmooths) {
        found.weighted_sum[row] += power;
      }
      value = exponentiate(value, kDetailed && !kCapped ? finite_power(power) : power, inverse_cap,
                           row, found);
    });
  }

  // Under a cap the epilogue takes longer than a narrow head's product. A power and a slope each
  // follow from the gap in one step, where going through the level takes two.
  __device__ __forceinline__ void take_usual_by_gaps(hopper::Box& values, float rate,
                                                     const Pair& shifts, Sums<Pair>& found) const {
    const LogitTransform<true> cap = columns.transforms->capped;
    // The slope is 4 * gap * (1 - gap). Its 4 goes into the exponential, and out of their sum.
    const float at_no_gap = cap.level_at(0) * rate + 2;
    const float per_gap = -2 * cap.level_at(0) * rate;
    Pair least_gap{1, 1};
    Pair fourfold_sum{};
    hopper::for_each_value(values, [&](float& value, int row, int) {
      const float gap = cap.gap_of(value);
      least_gap[row] = at_most(least_gap[row], gap);
      const float fourfold = fast_exp2(fmaf(gap, per_gap, shifts[row] + at_no_gap));
      fourfold_sum[row] += fourfold;
      value = kStores ? fourfold * fmaf(-gap, gap, gap) : value;
    });
    hopper::accumulate(found.max, {cap.level_at(least_gap[0]), cap.level_at(least_gap[1])},
                       hopper::Larger{});
    hopper::accumulate(found.exp_sum, {fourfold_sum[0] / 4, fourfold_sum[1] / 4});
  }

  // Two in five of a 50,000-class head's tiles hold a target, and wait for this. So it branches
  // around what only an edge or class weights need.
  __device__ __forceinline__ void take_any(hopper::Box& values, hopper::Place place, int half,
                                           int column, const Row& owned, float rate,
                                           Sums<Pair>& found) const {
    const Pair origins = hopper::from_owners(owned.origin, half);
    const auto power_of = [&](float level, int row) {
      return (level - origins[row]) * rate - kHeadroom;
    };
    columns.to_levels<kCapped, true>(values);
    const int first = column + hopper::column_of_thread();
    if constexpr (kSmooths) {
      add_weighted_powers(values, first, power_of, found.weighted_sum);
    }
    if (!columns.is_whole(column)) [[unlikely]] {
      hopper::for_each_value(values, [&](float& value, int, int offset) {
        value = offset < columns.count - first ? value : -kInfinity;
      });
    }
    take_out_targets(values, place, half, column, owned.target, found.max);
    const float inverse_cap = columns.transforms->inverse_cap;
    hopper::for_each_value(values, [&](float& value, int row, int) {
      const float power = power_of(value, row);
      value = exponentiate(value, kDetailed ? finite_power(power) : power, inverse_cap, row, found);
    });
  }

  __device__ __forceinline__ void add_weighted_powers(hopper::Box& levels, int first,
                                                      const auto& power_of, Pair& totals) const {
    if (columns.weights == nullptr) [[likely]] {
      hopper::for_each_value(levels, [&](float level, int row, int offset) {
        totals[row] += offset < columns.count - first ? power_of(level, row) : 0;
      });
    } else {
      hopper::for_each_value(levels, [&](float level, int row, int offset) {
        totals[row] += weighted_term(columns.weight(first + offset), power_of(level, row));
      });
    }
  }

  // It leaves -inf in their place, and raises `max` to the other levels.
  __device__ __forceinline__ void take_out_targets(hopper::Box& levels, hopper::Place place,
                                                   int half, int column, int owned_target,
                                                   Pair& max) const {
    const int first = column + hopper::column_of_thread();
    const std::array<int, 2> targets = hopper::from_owners(owned_target, half);
    Pair of_target{-kInfinity, -kInfinity};
    Pair before = max;
    hopper::for_each_value(levels, [&](float& level, int row, int offset) {
      of_target[row] = offset == targets[row] - first ? level : of_target[row];
      level = offset == targets[row] - first ? -kInfinity : level;
      max[row] = at_least(max[row], level);
      if constexpr (kDetailed) {
        before[row] = offset < targets[row] - first ? max[row] : before[row];
      }
    });
    TargetFindings own{};
    hopper::give_to_owners(of_target, half, own.level, hopper::Larger{});
    hopper::give_to_owners(before, half, own.max_before, hopper::Larger{});
    if (hopper::owns_row_of(half) && place.owned_row() < sums.rows &&
        columns.is_in_box(owned_target, column)) {
      findings[place.owned_row()] = own;
    }
  }

  // It returns what is to be stored. For an entropy, the power must be finite.
  __device__ __forceinline__ static float exponentiate(float level, float power, float inverse_cap,
                                                       int row, Sums<Pair>& found) {
    const float share = fast_exp2(power);
    found.exp_sum[row] += share;
    if constexpr (kDetailed) {
      found.exp_moment[row] += share * power;
    }
    return kStores && kCapped ? share * slope_at(level, inverse_cap) : share;
  }

  __device__ __forceinline__ static void give_to_owners(const Sums<Pair>& found, int half,
                                                        Sums<float>& own) {
    hopper::give_to_owners(found.max, half, own.max, hopper::Larger{});
    hopper::give_to_owners(found.exp_sum, half, own.exp_sum);
    if constexpr (kDetailed) {
      hopper::give_to_owners(found.exp_moment, half, own.exp_moment);
    }
    if constexpr (kSmooths) {
      hopper::give_to_owners(found.weighted_sum, half, own.weighted_sum);
    }
  }

  __device__ __forceinline__ void report(const Sums<float>& own, hopper::Place place) const {
    const float weight_sum =
        kSmooths && sums.weight_sum != nullptr ? columns.weight_of_tile(place) : 0;
    const int row = place.owned_row();
    if (row >= sums.rows) {
      return;
    }
    const int64_t index = sums.index(place.column / hopper::kTileColumns, row);
    sums.max[index] = own.max;
    sums.exp_sum[index] = own.exp_sum;
    if constexpr (kDetailed) {
      sums.exp_moment[index] = own.exp_moment;
    }
    if (kSmooths && sums.weighted_sum != nullptr) {
      sums.weighted_sum[index] = own.weighted_sum;
    }
    if (kSmooths && sums.weight_sum != nullptr) {
      sums.weight_sum[index] = weight_sum;
    }
  }
};

}  // namespace onepass::losses
