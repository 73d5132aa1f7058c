// find_top_classes_in_product: an epilogue that finds each box's sums, and stores the few boxes
// that beat the row's top classes so far.
#include "distillation/hopper/level_columns.cuh"

namespace onepass::losses {
namespace {

static_assert(kBoxClasses == cuda::kBoxColumns);

struct BoxesEpilogue {
  using Row = float;  // what a box has to beat, or NaN if all are needed

  LevelColumns columns;
  TopClasses top;
  int rows, boxes_in_row;
  SoftmaxSums* boxes;
  float* stored;
  int64_t stride;

  [[nodiscard]] __device__ Row load(hopper::Place place, int row) const {
    columns.fetch_bias(place);
    const int64_t number = top.tile.first_row + row;
    if (top.tile.is_dropped(number)) {
      return kInfinity;
    }
    return top.found() == top.count ? top.levels[(top.tile.token(number) + 1) * top.count - 1]
                                    : kNaN;
  }

  __device__ __forceinline__ void operator()(hopper::Boxes& all, hopper::Place place, Row owned,
                                             const hopper::BoxWriter& /*writer*/) const {
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const hopper::Pair to_beat = hopper::from_owners(owned, half);
      all.for_each(half, [&](hopper::Box& values, int box) {
        const int column = place.column + box * cuda::kBoxColumns;
        if (column >= columns.count) {
          return;
        }
        columns.convert(values, place, box);
        const hopper::Pair maxima = find_maxima(values);
        const int first_row = place.first_row_of_warp(half) + hopper::fresh_lane() / hopper::kQuad;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          if (!(maxima[row] <= to_beat[row]) && first_row + 8 * row < rows) {
            store_row(values, row, first_row + 8 * row, column);
          }
        }
        report(values, maxima, place, half, column);
      });
    }
  }

 private:
  // As in SoftmaxSums, they are finite. A NaN shows in the sums.
  __device__ __forceinline__ static hopper::Pair find_maxima(const hopper::Box& values) {
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    const auto [first, second] = hopper::reduce_rows(values, larger);
    return {cuda::reduce_lanes(fmaxf(first, -kLargestFinite), hopper::kQuad, larger),
            cuda::reduce_lanes(fmaxf(second, -kLargestFinite), hopper::kQuad, larger)};
  }

  // The stride is even, so a pair that starts in the row has room.
  __device__ __forceinline__ void store_row(const hopper::Box& values, int own_row, int row,
                                            int column) const {
    const int first = column + hopper::column_of_thread();
    float* start = stored + row * stride + first;
#pragma unroll
    for (int index = 2 * own_row; index < hopper::kBoxValues; index += 4) {
      if (hopper::offset_of(index) < columns.count - first) {
        cuda::store_pack(start + hopper::offset_of(index),
                         hopper::Pair{values[index], values[index + 1]});
      }
    }
  }

  __device__ __forceinline__ void report(hopper::Box& values, const hopper::Pair& maxima,
                                         hopper::Place place, int half, int column) const {
    const float rate = columns.levels.rate();
    hopper::for_each_value(values, [&](float& value, int row, int) {
      value = fast_exp2((value - maxima[row]) * rate);
    });
    const auto [first, second] = maxima;
    SoftmaxSums own{select(hopper::fresh_lane() % 2 != 0, second, first), 0};
    hopper::give_to_owners(hopper::reduce_rows(values), half, own.sum);
    if (const int row = place.owned_row(); hopper::owns_row_of(half) && row < rows) {
      cuda::store_pack(&boxes[int64_t{row} * boxes_in_row + column / kBoxClasses].max,
                       hopper::Pair{own.max, own.sum});
    }
  }
};

}  // namespace

void find_top_classes_in_product(const CudaContext& context, const TopClasses& top,
                                 const HeadOperands& operands, const RowsView<void>& room) {
  const hopper::Schedule schedule(context, operands.rows(), operands.classes(),
                                  operands.input.sizes[1]);
  const int boxes_in_row = narrow(ceil_div(operands.classes(), kBoxClasses));
  auto* boxes = context.scratch.array<SoftmaxSums>(operands.rows() * boxes_in_row);
  hopper::multiply(context, cuda::aligned(operands.input), cuda::aligned(operands.weight), {},
                   schedule,
                   BoxesEpilogue{{operands, top.tile.student_levels},
                                 top,
                                 schedule.rows,
                                 boxes_in_row,
                                 boxes,
                                 room.as<float>(),
                                 room.offsets[1]});
  choose_from_boxes(context, top, boxes, true);
}

}  // namespace onepass::losses
