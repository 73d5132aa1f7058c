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
        const auto finish = [&]<bool kIsUsual>(const auto& power_of) {
          exponentiate<kIsUsual>(values, power_of, found);
          if constexpr (kStores) {
            writer.write(hopper::RoundedBox::from_floats(values), place.first_row_of_warp(half),
                         column);
          }
        };
        columns.add_bias(values, box);
        if (unusual % 2 == 0 && !has_masked_class(values, rate)) [[likely]] {
          const auto power_of = [&](float level, int row) {
            return fmaf(level, rate, shifts[row]);
          };
          observe_usual(values, rate, shifts, found);
          finish.template operator()<true>(power_of);
        } else {
          const Pair origins = hopper::from_owners(owned.origin, half);
          const auto power_of = [&](float level, int row) {
            return (level - origins[row]) * rate - kHeadroom;
          };
          observe_any(values, place, half, column, owned.target, power_of, found);
          finish.template operator()<false>(power_of);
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
    float weight_sum = 0;
  };

  // An entropy multiplies each power by its share, which is NaN for a power of -inf. Treating such
  // a box as unusual spares the others an instruction a value. observe_usual needs these sums
  // anyway.
  __device__ __forceinline__ static bool has_masked_class(const hopper::Box& values, float rate) {
    if constexpr (kDetailed && !kCapped) {
      const Pair sums = hopper::reduce_rows(values);
      const bool is_masked = !is_finite((sums[0] + sums[1]) * rate);
      return __any_sync(cuda::kWholeWarp, static_cast<int>(is_masked)) != 0;
    } else {
      return false;
    }
  }

  __device__ __forceinline__ void observe_usual(hopper::Box& values, float rate, const Pair& shifts,
                                                Sums<Pair>& found) const {
    columns.to_levels<kCapped, false>(values);
    hopper::accumulate(found.max, hopper::reduce_rows(values, hopper::Larger{}), hopper::Larger{});
    if constexpr (kSmooths) {
      constexpr float kInRow = hopper::kBoxValues / 2.0F;
      const Pair sums = hopper::reduce_rows(values);
      hopper::accumulate(found.weighted_sum, {fmaf(sums[0], rate, kInRow * shifts[0]),
                                              fmaf(sums[1], rate, kInRow * shifts[1])});
      found.weight_sum += kInRow;
    }
  }

  // It leaves -inf in place of the targets, and past the last class.
  __device__ __forceinline__ void observe_any(hopper::Box& values, hopper::Place place, int half,
                                              int column, int owned_target, const auto& power_of,
                                              Sums<Pair>& found) const {
    columns.to_levels<kCapped, true>(values);
    const int first = column + hopper::column_of_thread();
    const std::array<int, 2> targets = hopper::from_owners(owned_target, half);
    Pair level{-kInfinity, -kInfinity};
    Pair before = found.max;
    hopper::for_each_value(values, [&](float& value, int row, int offset) {
      if constexpr (kSmooths) {
        const float weight = columns.weight(first + offset);
        found.weighted_sum[row] += weighted_term(weight, power_of(value, row));
        found.weight_sum += row == 0 ? weight : 0;
      }
      value = offset < columns.count - first ? value : -kInfinity;
      level[row] = offset == targets[row] - first ? value : level[row];
      value = offset == targets[row] - first ? -kInfinity : value;
      found.max[row] = at_least(found.max[row], value);
      if constexpr (kDetailed) {
        before[row] = offset < targets[row] - first ? found.max[row] : before[row];
      }
    });
    TargetFindings own{};
    hopper::give_to_owners(level, half, own.level, hopper::Larger{});
    hopper::give_to_owners(before, half, own.max_before, hopper::Larger{});
    if (hopper::owns_row_of(half) && place.owned_row() < sums.rows &&
        columns.is_in_box(owned_target, column)) {
      findings[place.owned_row()] = own;
    }
  }

  // It leaves what is to be stored.
  template <bool kIsUsual>
  __device__ __forceinline__ void exponentiate(hopper::Box& values, const auto& power_of,
                                               Sums<Pair>& found) const {
    if constexpr (kStores && kCapped) {
      const float inverse_cap = columns.transforms->inverse_cap;
      hopper::for_each_value(values, [&](float& value, int row, int) {
        const float share = share_of<kIsUsual>(power_of(value, row), found.exp_moment[row]);
        found.exp_sum[row] += share;
        value = share * slope_at(value, inverse_cap);
      });
    } else {
      hopper::for_each_value(values, [&](float& value, int row, int) {
        value = share_of<kIsUsual>(power_of(value, row), found.exp_moment[row]);
      });
      hopper::accumulate(found.exp_sum, hopper::reduce_rows(values));
    }
  }

  template <bool kIsUsual>
  __device__ __forceinline__ static float share_of(float power, float& moment) {
    const float share = fast_exp2(power);
    if constexpr (kDetailed) {
      moment += share * (kIsUsual ? power : finite_power(power));
    }
    return share;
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
      own.weight_sum = cuda::reduce_lanes(found.weight_sum, hopper::kQuad);
    }
  }

  __device__ __forceinline__ void report(const Sums<float>& own, hopper::Place place) const {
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
      sums.weight_sum[index] = own.weight_sum;
    }
  }
};

}  // namespace onepass::losses
