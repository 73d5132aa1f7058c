// differentiate_product: the product again, with an epilogue that stores the logits' gradient.
#include "losses/hopper/logit_tile.cuh"
#include "onepass/losses/factored_rows.h"
#include "onepass/losses/number_steps.h"

namespace onepass::losses {
namespace {

struct alignas(8) GradientRow {
  LogitGradient gradient;
  int target;
};

// `scale` is as in TokenGradient.
__device__ GradientRow describe_row(const HeadTile& tile, const GradientInputs& saved, int64_t row,
                                    float scale) {
  const int64_t token = tile.tokens[row];
  if (tile.labels.is_ignored(token)) {
    return {{kInfinity, 0, 0, 0, 0}, -1};
  }
  return {TokenGradient(tile.labels, *saved.normalizers, saved.upstream, token, scale)
              .with(tile.labels, saved.summaries[token]),
          locate_target(tile, row)};
}

// `by_z` may be null.
__global__ void __launch_bounds__(kRowThreads)
    describe_rows(const __grid_constant__ HeadTile tile,
                  const __grid_constant__ ProductGradient work, GradientRow* by_logit,
                  GradientRow* by_z, Transforms* transforms, LossNumbers* numbers) {
  const int64_t row = cuda::block_index() * kRowThreads + cuda::thread_index();
  if (row == 0) {
    *numbers = tile.labels.numbers();
    *transforms = Transforms(*numbers);
  }
  if (row < tile.rows()) {
    by_logit[row] = describe_row(tile, {work.saved.summaries, work.in_units, work.saved.upstream},
                                 row, tile.labels.numbers().logit_scale);
    if (by_z != nullptr) {
      by_z[row] = describe_row(tile, work.saved, row, 1);
    }
  }
}

struct GradientWork {
  Columns columns;
  int rows;
  const GradientRow* by_logit;
  float* rounding;
  // For learnt numbers. The last has one for each tile across and each row, with the rows adjacent.
  const GradientRow* by_z;
  const LossNumbers* numbers;
  LogitSlopes* slopes;
};

// `kHasMore` is for smoothing and an entropy's gradient, and `kLearns` for the numbers' slopes.
template <bool kCapped, bool kHasMore, bool kLearns>
struct GradientEpilogue : GradientWork {
  using Row = GradientRow;
  using Pair = hopper::Pair;

  [[nodiscard]] __device__ Row load(hopper::Place place, int row) const {
    columns.fetch_bias(place);
    return by_logit[row];
  }

  __device__ __forceinline__ void operator()(hopper::Boxes& boxes, hopper::Place place,
                                             const Row& owned,
                                             const hopper::BoxWriter& writer) const {
    const float rate = columns.transforms->rate;
    unsigned unusual = columns.unusual_boxes(place, owned.target, false);
    LogitSlopes own_slopes{};
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      Pair by_cap{};
      Pair by_scale{};
      boxes.for_each(half, [&](hopper::Box& values, int box) {
        const int column = place.column + box * cuda::kBoxColumns;
        columns.add_bias(values, box);
        if constexpr (kLearns) {
          add_slopes(values, column,
                     hopper::from_owners(by_z[min(place.owned_row(), rows - 1)], half), by_cap,
                     by_scale);
        }
        const auto write = [&] {
          writer.write(hopper::RoundedBox::from_floats(values), place.first_row_of_warp(half),
                       column);
        };
        if (unusual % 2 == 0) [[likely]] {
          differentiate<true>(values, column, hopper::from_owners(owned, half), rate);
          write();
        } else {
          differentiate<false>(values, column, hopper::from_owners(owned, half), rate);
          report_rounding(values, place, half, column, owned.target);
          write();
        }
        unusual /= 2;
      });
      if constexpr (kLearns) {
        hopper::give_to_owners(by_cap, half, own_slopes.softcap);
        hopper::give_to_owners(by_scale, half, own_slopes.logit_scale);
      }
    }
    if (kLearns && place.owned_row() < rows) {
      slopes[int64_t{place.column / hopper::kTileColumns} * rows + place.owned_row()] = own_slopes;
    }
  }

  __device__ __forceinline__ void report_rounding(hopper::Box& values, hopper::Place place,
                                                  int half, int column, int owned_target) const {
    const std::array<int, 2> targets = hopper::from_owners(owned_target - column, half);
    const int first = hopper::column_of_thread();
    Pair entries{};
    hopper::for_each_value(values, [&](float value, int row, int offset) {
      entries[row] = offset == targets[row] - first ? value : entries[row];
    });
    float entry = 0;
    hopper::give_to_owners(entries, half, entry);
    if (rounding != nullptr && hopper::owns_row_of(half) && place.owned_row() < rows &&
        columns.is_in_box(owned_target, column)) {
      rounding[place.owned_row()] = to_float(from_float<BFloat16>(entry)) - entry;
    }
  }

  template <bool kIsUsual>
  __device__ __forceinline__ void differentiate(hopper::Box& values, int column,
                                                const std::array<Row, 2>& pair, float rate) const {
    columns.to_levels<kCapped, !kIsUsual>(values);
    const float inverse_cap = kCapped ? columns.transforms->inverse_cap : 0;
    const int first = kIsUsual ? 0 : column + hopper::column_of_thread();
    hopper::for_each_value(values, [&](float& value, int row, int offset) {
      const LogitGradient& gradient = pair[row].gradient;
      float found = gradient.of_other<kHasMore>(value, rate);
      if constexpr (!kIsUsual) {
        found = offset == pair[row].target - first ? gradient.of_target : found;
      }
      if constexpr (kHasMore) {
        found -= gradient.on_each * (kIsUsual ? 1 : columns.weight(first + offset));
      }
      value = kCapped ? found * slope_at(value, inverse_cap) : found;
      value = kIsUsual || offset < columns.count - first ? value : 0;
    });
  }

  __device__ __forceinline__ void add_slopes(hopper::Box& values, int column,
                                             const std::array<Row, 2>& pair, Pair& by_cap,
                                             Pair& by_scale) const {
    const int first = column + hopper::column_of_thread();
    const std::array of_rows{RowSlopes(*numbers, pair[0].gradient),
                             RowSlopes(*numbers, pair[1].gradient)};
    hopper::for_each_value(values, [&](float value, int row, int offset) {
      const LogitSlopes found = of_rows[row].template of<kCapped>(
          value, columns.weight(first + offset), first + offset == pair[row].target);
      by_cap[row] += first + offset < columns.count ? found.softcap : 0;
      by_scale[row] += first + offset < columns.count ? found.logit_scale : 0;
    });
  }
};

__global__ void __launch_bounds__(kRowThreads)
    sum_slopes(const __grid_constant__ HeadTile tile, const __grid_constant__ ProductGradient work,
               const LogitSlopes* per_tile) {
  const int64_t row = cuda::block_index() * kRowThreads + cuda::thread_index();
  if (row >= tile.rows() || tile.labels.is_ignored(tile.tokens[row])) {
    return;
  }
  const int64_t tiles = ceil_div(tile.classes(), hopper::kTileColumns);
  const auto total = cuda::sum_terms<4, RowSlopes::Sums>(0, tiles, 1, [&](int64_t across) {
    const LogitSlopes part = per_tile[across * tile.rows() + row];
    return RowSlopes::Sums{part.softcap, part.logit_scale};
  });
  work.slopes[row] = work.slopes[row] + slopes_of_tile(tile.labels, work.saved, tile.tokens[row],
                                                       tile.first_class, total);
}

}  // namespace

void differentiate_product(const CudaContext& context, const HeadTile& tile,
                           const ProductGradient& gradient) {
  const bool learns = gradient.slopes != nullptr;
  const Columns columns(context, tile);
  const hopper::Schedule schedule(context, tile.rows(), tile.classes(), tile.input.sizes[1]);
  const int64_t sum_count = ceil_div(tile.classes(), hopper::kTileColumns) * tile.rows();
  auto* slopes = learns ? context.scratch.array<LogitSlopes>(sum_count) : nullptr;
  auto* by_logit = context.scratch.array<GradientRow>(tile.rows());
  auto* by_z = learns ? context.scratch.array<GradientRow>(tile.rows()) : nullptr;
  auto* numbers = context.scratch.array<LossNumbers>(1);
  const int64_t row_blocks = ceil_div(tile.rows(), kRowThreads);
  cuda::launch(context, describe_rows, row_blocks, {kRowThreads}, tile, gradient, by_logit, by_z,
               columns.transforms, numbers);

  const GradientWork work{columns, schedule.rows, by_logit, gradient.rounding,
                          by_z,    numbers,       slopes};
  const auto multiply = [&]<bool kHasMore, bool kLearns> {
    const auto with = [&](const auto& epilogue) {
      hopper::multiply(context, cuda::aligned(tile.input), cuda::aligned(tile.weight),
                       cuda::aligned(gradient.grad_logits), schedule, epilogue);
    };
    columns.is_capped ? with(GradientEpilogue<true, kHasMore, kLearns>{work})
                      : with(GradientEpilogue<false, kHasMore, kLearns>{work});
  };
  if (learns) {
    multiply.operator()<true, true>();
  } else if (columns.may_smooth || gradient.saved.upstream.entropy.data != nullptr) {
    multiply.operator()<true, false>();
  } else {
    multiply.operator()<false, false>();
  }
  if (learns) {
    cuda::launch(context, sum_slopes, row_blocks, {kRowThreads}, tile, gradient, slopes);
  }
}

}  // namespace onepass::losses
