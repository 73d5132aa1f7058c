// pick_in_product: an epilogue that takes the picks out, and sums and stores the rest's
// exponentials.
//
// Those need an *origin* to be measured from before the row's maximum is known. A small product
// first finds the maximum of the first few classes. A row with a class far above that is made
// again.
#include <limits>

#include "distillation/hopper/level_columns.cuh"
#include "hopper/rescues.cuh"

namespace onepass::losses {
namespace {

constexpr int kSampledClasses = 2 * hopper::kTileColumns;
// As a power. It leaves room for FindPickCoefficients and the gradients' sums in a float's range.
constexpr float kMostPeak = 40;
constexpr int kMergingWarps = 16;
constexpr int kNoColumn = std::numeric_limits<int>::max();

// Of a tile's part of the rest. Unlike in SoftmaxSums, the sum is measured from the origin.
struct alignas(8) RestSums {
  float max = -kLargestFinite, sum = 0;

  __device__ friend RestSums operator+(RestSums a, RestSums b) {
    return {fmaxf(a.max, b.max), a.sum + b.sum};
  }
};
static_assert(sizeof(RestSums) * kClassesPerPickingByte == hopper::kTileColumns);

struct PickingEpilogue {
  struct Row {
    float origin;
    int column;     // of the next pick
    int64_t entry;  // of that pick
    int64_t end;    // of the row's entries
  };

  LevelColumns columns;
  SoftmaxProgram program;
  Picks picks;
  int rows, stored_columns;
  bool has_origins;
  RestSums* sums;  // for each tile across and each row, with the rows adjacent

  [[nodiscard]] __device__ Row load(hopper::Place place, int row) const {
    columns.fetch_bias(place);
    const int64_t number = program.tile.first_row + row;
    if (place.owned_row() >= rows || program.tile.is_dropped(number)) {
      return {kInfinity, kNoColumn, 0, 0};
    }
    const int64_t first = program.tile.token(number) * picks.count;
    Row own{has_origins ? program.first[number].max : 0, kNoColumn, first, first + picks.count};
    for (int64_t high = own.end; own.entry < high;) {
      const int64_t middle = (own.entry + high) / 2;
      if (picks.classes[middle] < place.column) {
        own.entry = middle + 1;
      } else {
        high = middle;
      }
    }
    advance(own, place.column);
    return own;
  }

  __device__ __forceinline__ void operator()(hopper::Boxes& boxes, hopper::Place place, Row own,
                                             const hopper::BoxWriter& writer) const {
    const Levels& levels = columns.levels;
    RestSums found;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const hopper::Pair origins = hopper::from_owners(own.origin, half);
      hopper::Pair maxima{-kLargestFinite, -kLargestFinite};
      hopper::Pair totals{};
      boxes.for_each(half, [&](hopper::Box& values, int box) {
        const int column = place.column + box * cuda::kBoxColumns;
        columns.add_bias(values, box);
        take_picks(values, half, column, own);
        columns.to_levels(values, column);
        hopper::accumulate(maxima, hopper::reduce_rows(values, hopper::Larger{}), hopper::Larger{});
        const auto exponentiate = [&](const auto& slope_at) {
          hopper::for_each_value(values, [&](float& value, int row, int) {
            const float share = fast_exp2((value - origins[row]) * levels.rate());
            totals[row] += share;
            value = share * slope_at(value);
          });
        };
        if (levels.is_capped()) {
          exponentiate([&](float level) { return levels.cap_slope(level); });
        } else {
          exponentiate([](float) { return 1.0F; });
        }
        if (column < stored_columns) {
          writer.write(hopper::RoundedBox::from_floats(values), place.first_row_of_warp(half),
                       column);
        }
      });
      hopper::give_to_owners(maxima, half, found.max, hopper::Larger{});
      hopper::give_to_owners(totals, half, found.sum);
    }
    if (const int row = place.owned_row(); row < rows) {
      sums[int64_t{place.column / hopper::kTileColumns} * rows + row] = found;
    }
  }

 private:
  // To the row's first pick that counts, from that column on.
  __device__ __forceinline__ void advance(Row& own, int least) const {
    for (own.column = kNoColumn; own.entry < own.end; ++own.entry) {
      const int64_t index = picks.classes[own.entry];
      if (index >= least && !picks.is_padding(index)) {
        own.column = index < columns.count ? static_cast<int>(index) : kNoColumn;
        return;
      }
    }
  }

  // Each round takes one from every row that has any left in the box.
  __device__ __forceinline__ void take_picks(hopper::Box& values, int half, int column,
                                             Row& own) const {
    const auto is_due = [&] {
      return hopper::owns_row_of(half) && own.column < column + cuda::kBoxColumns;
    };
    while (__any_sync(cuda::kWholeWarp, is_due() ? 1 : 0) != 0) {
      const std::array<int, 2> due = hopper::from_owners(own.column - column, half);
      const int first = hopper::column_of_thread();
      hopper::Pair taken{-kInfinity, -kInfinity};
      hopper::for_each_value(values, [&](float& value, int row, int offset) {
        const bool is_pick = offset == due[row] - first;
        taken[row] = is_pick ? value : taken[row];
        value = is_pick ? columns.levels.absent() : value;
      });
      float logit = 0;
      hopper::give_to_owners(taken, half, logit, hopper::Larger{});
      if (is_due()) {
        picks.logits[own.entry] = logit;
        advance(own, own.column + 1);
      }
    }
  }
};

enum class Stage : uint8_t { kSample, kWhole, kRescue };

// A lane takes a row, so that loads are adjacent, and the warps share out its tiles.
__global__ void __launch_bounds__(kMergingWarps* cuda::kWarpSize)
    merge_tiles(const __grid_constant__ PickingEpilogue work, hopper::Rescues rescues,
                Stage stage) {
  __shared__ std::array<std::array<float2, cuda::kWarpSize>, kMergingWarps> shares;
  const int row = static_cast<int>(cuda::block_index()) * cuda::kWarpSize + cuda::lane_index();
  const bool is_wanted = row < work.rows && (stage != Stage::kRescue ||
                                             rescues.is_chosen[row / rescues.strip_rows] != 0);
  if (is_wanted) {
    const auto share = cuda::sum_terms<8, RestSums>(
        cuda::warp_index(), ceil_div(work.columns.count, hopper::kTileColumns), kMergingWarps,
        [&](int64_t tile) { return work.sums[tile * work.rows + row]; });
    shares[cuda::warp_index()][cuda::lane_index()] = {share.max, share.sum};
  }
  __syncthreads();
  if (cuda::warp_index() > 0 || !is_wanted) {
    return;
  }
  RestSums all;
  for (const auto& of_warp : shares) {
    all = all + RestSums{of_warp[cuda::lane_index()].x, of_warp[cuda::lane_index()].y};
  }
  if (stage == Stage::kSample) {
    rescues.clear(row);
  }
  const int64_t number = work.program.tile.first_row + row;
  if (work.program.tile.is_dropped(number)) {
    return;
  }
  SoftmaxSums& rest = work.program.first[number];
  const bool is_too_far = (all.max - rest.max) * work.columns.levels.rate() > kMostPeak;
  if (stage == Stage::kWhole && is_too_far) {
    rescues.add(row);
  }
  rest = {stage == Stage::kSample || is_too_far ? all.max : rest.max, all.sum};
}

}  // namespace

void pick_in_product(const CudaContext& context, const SoftmaxProgram& program, const Picks& picks,
                     const HeadOperands& operands) {
  const int rows = narrow(operands.rows());
  const int64_t depth = operands.input.sizes[1];
  auto* sums =
      context.scratch.array<RestSums>(ceil_div(operands.classes(), hopper::kTileColumns) * rows);
  const hopper::Schedule whole(context, rows, operands.classes(), depth);
  const hopper::Rescues rescues(context, whole);
  const auto run = [&](Stage stage, hopper::Schedule schedule, const RowsView<void>& stored) {
    HeadOperands part = operands;
    part.weight.sizes[0] = schedule.columns;
    schedule.chosen = stage == Stage::kRescue ? rescues.chosen : nullptr;
    const PickingEpilogue work{{part, program.tile.student_levels},
                               program,
                               picks,
                               rows,
                               narrow(stored.columns),
                               stage != Stage::kSample,
                               sums};
    hopper::multiply(context, cuda::aligned(part.input), cuda::aligned(part.weight),
                     stored.columns > 0 ? cuda::aligned(stored) : cuda::AlignedMatrix{}, schedule,
                     work);
    if (picks.has_rest) {
      cuda::launch(context, merge_tiles, ceil_div(rows, cuda::kWarpSize),
                   {kMergingWarps * cuda::kWarpSize}, work, rescues, stage);
    }
  };
  if (!picks.has_rest) {
    run(Stage::kSample, whole, {});
    return;
  }
  run(Stage::kSample,
      {context, rows, std::min<int64_t>(operands.classes(), kSampledClasses), depth}, {});
  run(Stage::kWhole, whole, program.tile.gradient);
  run(Stage::kRescue, whole, program.tile.gradient);
}

}  // namespace onepass::losses
