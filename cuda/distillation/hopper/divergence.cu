// differentiate_products: both models' products in one kernel, which stores only the gradient.
//
// The teacher's epilogue hands each tile's levels to the student's, thread by thread. A block
// always uses the same memory for that, so it stays in the cache.
#include <cuda_pipeline.h>

#include "distillation/hopper/both_models.cuh"

namespace onepass::losses {
namespace {

using V = Run;

constexpr int kRowThreads = 128;
constexpr int kTileRuns = 2 * hopper::kTileBoxes * kBoxRuns;
constexpr int64_t kBlockRuns = int64_t{kTileRuns} * hopper::kGroupThreads;

__device__ int thread_in_group(hopper::Place place) {
  return place.warp * cuda::kWarpSize + hopper::fresh_lane();
}

struct Handover {
  float4* runs;

  // This thread's first run in a box. Each next one is kGroupThreads further.
  [[nodiscard]] __device__ float4* of_box(hopper::Place place, int half, int box) const {
    const int run = (half * hopper::kTileBoxes + box) * kBoxRuns;
    const int offset = run * hopper::kGroupThreads + thread_in_group(place);
    return runs + (cuda::block_index() * kBlockRuns + offset);
  }
};

// A tile leaves no registers for loads to wait in, so the next few runs come through shared memory.
constexpr int kRunsAhead = 4;

__device__ float4& slot_of(hopper::Place place, int run) {
  __shared__ std::array<std::array<float4, hopper::kGroupThreads>, kRunsAhead> slots;
  return slots[run % kRunsAhead][thread_in_group(place)];
}

__device__ __forceinline__ void request(hopper::Place place, const float4* of_box, int run,
                                        bool exists) {
  if (exists) {
    __pipeline_memcpy_async(&slot_of(place, run), of_box + ptrdiff_t{run} * hopper::kGroupThreads,
                            sizeof(float4));
  }
  __pipeline_commit();
}

// The oldest that was requested.
__device__ __forceinline__ V receive(hopper::Place place, int run) {
  __pipeline_wait_prior(kRunsAhead - 1);
  return std::bit_cast<V>(float4(slot_of(place, run)));
}

struct TeacherEpilogue {
  struct Row {};

  LevelColumns columns;
  Handover handover;

  [[nodiscard]] __device__ Row load(hopper::Place place, int /*row*/) const {
    columns.fetch_bias(place);
    return {};
  }

  __device__ __forceinline__ void operator()(hopper::Boxes& boxes, hopper::Place place, Row /*row*/,
                                             const hopper::BoxWriter& /*writer*/) const {
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      boxes.for_each(half, [&](hopper::Box& values, int box) {
        columns.convert(values, place, box);
        float4* runs = handover.of_box(place, half, box);
#pragma unroll
        for (int run = 0; run < kBoxRuns; ++run) {
          __stcg(runs + ptrdiff_t{run} * hopper::kGroupThreads,
                 std::bit_cast<float4>(run_of(values, run)));
        }
      });
    }
  }
};

struct GradientRow {
  RowScales scales;
  float pull, factor;
  int target;
  int is_zero;
};

__global__ void __launch_bounds__(kRowThreads)
    describe_rows(const __grid_constant__ DivergenceProgram program, GradientRow* rows) {
  const RowTile& tile = program.tile;
  const int64_t line = cuda::block_index() * kRowThreads + cuda::thread_index();
  if (line >= tile.gradient.rows) {
    return;
  }
  const Segment segment{line, 0, static_cast<int>(tile.gradient.columns)};
  const int64_t row = tile.row(segment);
  if (tile.is_dropped(row) || DivergenceProgram::has_no_gradient(program.second[row])) {
    rows[line] = {{}, 0, 0, -1, 1};
    return;
  }
  rows[line] = {program.scales_of(program.first[row]), program.second[row].pull, tile.factors[row],
                program.options.on_cross_entropy != 0 ? program.locate_target(segment) : -1, 0};
}

template <DivergenceKind kKind>
struct StudentEpilogue {
  struct Row {};  // too large for the registers that a tile leaves, so it is in shared memory

  LevelColumns columns;
  Handover handover;
  DivergenceProgram program;
  float relative_gain;
  const GradientRow* rows;

  [[nodiscard]] __device__ Row load(hopper::Place place, int row) const {
    columns.fetch_bias(place);
    held_rows()[place.owned_row() - place.row] = rows[row];
    return {};
  }

  __device__ __forceinline__ void operator()(hopper::Boxes& boxes, hopper::Place place, Row /*row*/,
                                             const hopper::BoxWriter& writer) const {
#pragma unroll
    for (int run = 0; run < kRunsAhead; ++run) {
      request(place, handover.of_box(place, 0, 0), run, true);
    }
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      boxes.for_each(half, [&](hopper::Box& values, int box) {
        const int column = place.column + box * cuda::kBoxColumns;
        columns.convert(values, place, box);
        const float4* runs = handover.of_box(place, half, box);
        const bool is_last = half == 1 && box == hopper::kTileBoxes - 1;
        GradientRow row;
#pragma unroll
        for (int run = 0; run < kBoxRuns; ++run) {
          if (run % kRowRuns == 0) {
            row = held_rows()[place.first_row_of_warp(half) - place.row +
                              hopper::fresh_lane() / hopper::kQuad +
                              8 * hopper::row_of(index_in_box(run, 0))];
          }
          const V found = differentiate(run_of(values, run), receive(place, run), row,
                                        column + hopper::offset_of(index_in_box(run, 0)));
          request(place, runs, run + kRunsAhead, run + kRunsAhead < kBoxRuns || !is_last);
#pragma unroll
          for (int lane = 0; lane < V::kCount; ++lane) {
            values[index_in_box(run, lane)] = row.is_zero != 0 ? 0 : found.raw[lane];
          }
        }
        writer.write(hopper::RoundedBox::from_floats(values), place.first_row_of_warp(half),
                     column);
      });
    }
  }

 private:
  __device__ static std::array<GradientRow, hopper::kTileRows>& held_rows() {
    __shared__ std::array<GradientRow, hopper::kTileRows> held;
    return held;
  }

  // `column` is that of the quad's first value in the run.
  [[nodiscard]] __device__ __forceinline__ V differentiate(const V& levels, const V& teacher_levels,
                                                           const GradientRow& row,
                                                           int column) const {
    const ClassPair<V> pair = program.pair_of(levels, teacher_levels, row.scales, relative_gain);
    V s = pair.s;
    V pull = program.options.mixture.careful_terms<kKind>(pair).pull;
    if (program.bends_pulls()) {
      const auto is_target = [&] {
        return V(cuda::Floats<V::kCount>{0, 1, 8, 9}) ==
               static_cast<float>(row.target - column - hopper::column_of_thread());
      };
      program.bend(levels, row.scales, is_target, s, pull);
    }
    return (pull - s * row.pull) * row.factor;
  }
};

}  // namespace

void differentiate_products(const CudaContext& context, const DivergenceProgram& program,
                            const HeadOperands& student, const HeadOperands& teacher) {
  const RowTile& tile = program.tile;
  const hopper::Schedule schedule(context, student.rows(), student.classes(),
                                  student.input.sizes[1] + teacher.input.sizes[1]);
  auto* rows = context.scratch.array<GradientRow>(student.rows());
  cuda::launch(context, describe_rows, ceil_div(student.rows(), kRowThreads), {kRowThreads},
               program, rows);

  const hopper::Products<2> products =
      both_products(student, teacher,
                    cuda::tensor_map(cuda::aligned(tile.gradient), hopper::kWarpRows), schedule);
  const auto multiply = [&]<DivergenceKind kKind> {
    const auto kernel =
        hopper::multiply_both_with_epilogues<TeacherEpilogue, StudentEpilogue<kKind>>;
    constexpr int64_t kMostClusters =
        kHandoverBytes / (hopper::kClusterBlocks * kBlockRuns * int{sizeof(float4)});
    const int64_t blocks =
        std::min(hopper::count_blocks(kernel, schedule), kMostClusters * hopper::kClusterBlocks);
    const Handover handover{context.scratch.array<float4>(blocks * kBlockRuns)};
    cuda::launch(
        context, kernel, blocks, hopper::kProductBlock<2>, products,
        TeacherEpilogue{{teacher, tile.teacher_levels}, handover},
        StudentEpilogue<kKind>{
            {student, tile.student_levels}, handover, program, program.relative_gain(), rows});
  };
  switch (program.options.mixture.kind) {
    using enum DivergenceKind;
    case kForward:
      multiply.operator()<kForward>();
      break;
    case kReverse:
      multiply.operator()<kReverse>();
      break;
    case kEven:
      multiply.operator()<kEven>();
      break;
    case kUneven:
      multiply.operator()<kUneven>();
      break;
    case kLopsided:
      multiply.operator()<kLopsided>();
      break;
  }
}

}  // namespace onepass::losses
