// sum_divergence_in_products: both passes, for a forward that keeps no gradient.
//
// The products' epilogues store their levels, and find each tile's part of the first pass. So the
// second pass has no need to hold a row. It streams the levels, and waits only for memory.
#include <utility>

#include "distillation/hopper/both_models.cuh"

namespace onepass::losses {
namespace {

constexpr int kTermThreads = 256;
constexpr int64_t kSegmentClasses = 16 << 10;

static_assert(kClassesPerStoredTile == hopper::kTileColumns);
static_assert(kStoredTileBytes == hopper::kTileColumns * sizeof(float) + sizeof(SoftmaxSums));

// One model's. A tile's classes are in the order of its threads, since a sum needs no other.
struct StoredTiles {
  Run* runs;
  SoftmaxSums* sums;
  int count;  // in a row

  [[nodiscard]] __device__ float4* at(int64_t line, int64_t column) const {
    return reinterpret_cast<float4*>(runs) +
           (line * count * (hopper::kTileColumns / Run::kCount) + column / Run::kCount);
  }
  [[nodiscard]] __device__ SoftmaxSums* sums_of(int64_t line) const { return sums + line * count; }
};

struct StoringEpilogue {
  struct Row {};

  LevelColumns columns;
  StoredTiles stored;
  int rows;

  [[nodiscard]] __device__ Row load(hopper::Place place, int /*row*/) const {
    columns.fetch_bias(place);
    return {};
  }

  __device__ __forceinline__ void operator()(hopper::Boxes& boxes, hopper::Place place, Row /*row*/,
                                             const hopper::BoxWriter& /*writer*/) const {
    SoftmaxSums own{};
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      hopper::Pair maxima{-kLargestFinite, -kLargestFinite};
      hopper::Pair totals{};
      boxes.for_each(half, [&](hopper::Box& values, int box) {
        columns.convert(values, place, box);
        store(values, place, half, box);
        add_exponentials(values, maxima, totals);
      });
      hopper::give_to_owners(maxima, half, own.max, hopper::Larger{});
      hopper::give_to_owners(totals, half, own.sum);
    }
    if (const int row = place.owned_row(); row < rows) {
      cuda::store_pack(&stored.sums_of(row)[place.column / hopper::kTileColumns].max,
                       hopper::Pair{own.max, own.sum});
    }
  }

 private:
  __device__ __forceinline__ void store(const hopper::Box& values, hopper::Place place, int half,
                                        int box) const {
    const int lane = hopper::fresh_lane();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int line = place.first_row_of_warp(half) + lane / hopper::kQuad + 8 * row;
      if (line < rows) {
        float4* first =
            stored.at(line, place.column + box * cuda::kBoxColumns) + lane % hopper::kQuad;
#pragma unroll
        for (int run = 0; run < kRowRuns; ++run) {
          const auto value = std::bit_cast<float4>(run_of(values, row * kRowRuns + run));
          __stcg(first + ptrdiff_t{run} * hopper::kQuad, value);
        }
      }
    }
  }

  // A quad shares its maxima. A NaN shows in the totals.
  __device__ __forceinline__ void add_exponentials(hopper::Box& values, hopper::Pair& maxima,
                                                   hopper::Pair& totals) const {
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    const float rate = columns.levels.rate();
    const hopper::Pair of_box = hopper::reduce_rows(values, larger);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float raised =
          cuda::reduce_lanes(larger(maxima[row], of_box[row]), hopper::kQuad, larger);
      totals[row] *= fast_exp2((maxima[row] - raised) * rate);
      maxima[row] = raised;
    }
    hopper::for_each_value(values, [&](float& value, int row, int) {
      value = fast_exp2((value - maxima[row]) * rate);
    });
    hopper::accumulate(totals, hopper::reduce_rows(values));
  }
};

// A warp for each model.
__global__ void __launch_bounds__(2 * cuda::kWarpSize)
    merge_softmaxes(const __grid_constant__ DivergenceProgram program, StoredTiles student,
                    StoredTiles teacher) {
  constexpr int kBatch = 24;  // enough for 147,456 classes in one wait for memory
  struct Highest {
    float level = -kLargestFinite;
    __device__ Highest operator+(Highest other) const { return {fmaxf(level, other.level)}; }
  };
  __shared__ std::array<SoftmaxSums, 2> found;
  const bool is_student = cuda::warp_index() == kStudent;
  const SoftmaxSums* tiles = (is_student ? student : teacher).sums_of(cuda::block_index());
  const float rate =
      (is_student ? program.tile.student_levels : program.tile.teacher_levels).rate();
  const auto over_tiles = [&]<typename Sum>(Sum, const auto& term) {
    return cuda::reduce_lanes(
        cuda::sum_terms<kBatch, Sum>(cuda::lane_index(), student.count, cuda::kWarpSize,
                                     [&](int64_t tile) { return term(tiles[tile]); }),
        cuda::kWarpSize);
  };
  const float max = over_tiles(Highest{}, [](SoftmaxSums tile) { return Highest{tile.max}; }).level;
  const float sum =
      over_tiles(0.0F, [&](SoftmaxSums tile) { return tile.sum * tile.fading_to(max, rate); });
  if (cuda::lane_index() == 0) {
    found[cuda::warp_index()] = {max, sum};
  }
  __syncthreads();
  if (cuda::thread_index() == 0) {
    const int64_t row = program.tile.first_row + cuda::block_index();
    // That of equal models, so that any later pass over the row takes the careful terms too.
    const float overlap = sqrtf(found[kStudent].sum * found[kTeacher].sum);
    program.first[row] = program.tile.is_dropped(row)
                             ? Softmaxes{}
                             : Softmaxes{found[kStudent], found[kTeacher], 0, 0, overlap, 0};
  }
}

// A thread's share, with what find_careful_sums uses. Its next loads are always on their way.
class StreamedSegment {
 public:
  using V = Run;
  const Segment segment;

  __device__ StreamedSegment(Segment segment, StoredTiles student, StoredTiles teacher)
      : segment(segment),
        starts_{student.at(segment.line, segment.start), teacher.at(segment.line, segment.start)} {}

  template <typename Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
    const int runs = segment.length / V::kCount;
    const auto fetch = [&](int run) {
      const int inside = min(run, runs - 1);
      return std::array{__ldcs(starts_[kStudent] + inside), __ldcs(starts_[kTeacher] + inside)};
    };
    auto next = fetch(cuda::thread_index());
#pragma unroll 1
    for (int run = cuda::thread_index(); run < runs; run += kTermThreads) {
      current_ = std::exchange(next, fetch(run + kTermThreads));
      body(run * V::kCount);
    }
  }

  [[nodiscard]] __device__ V load(Side side, int /*offset*/) const {
    return std::bit_cast<V>(current_[side]);
  }

  [[nodiscard]] __device__ static float total(const V& values) {
    const auto [a, b, c, d] = values.raw;
    return (a + b) + (c + d);
  }

 private:
  std::array<const float4*, 2> starts_;
  mutable std::array<float4, 2> current_;
};

__global__ void __launch_bounds__(kTermThreads, 4)
    sum_streamed_terms(const __grid_constant__ DivergenceProgram program, Segments segments,
                       StoredTiles student, StoredTiles teacher, DivergenceSums* parts) {
  const Segment segment = segments[cuda::block_index()];
  const int64_t row = program.tile.row(segment);
  DivergenceSums sums{};
  if (!program.tile.is_dropped(row)) {
    sums = program.find_careful_sums(StreamedSegment(segment, student, teacher),
                                     Softmaxes(program.first[row]));
  }
  sums = cuda::reduce_block<kTermThreads>(sums);
  if (cuda::thread_index() == 0) {
    parts[cuda::block_index()] = sums;
  }
}

// A warp for each row.
__global__ void __launch_bounds__(cuda::kWarpSize)
    merge_terms(const DivergenceSums* parts, int64_t count, DivergenceSums* merged) {
  const DivergenceSums* of_row = parts + cuda::block_index() * count;
  const auto sums = cuda::reduce_lanes(
      cuda::sum_terms<4, DivergenceSums>(cuda::lane_index(), count, cuda::kWarpSize,
                                         [&](int64_t part) { return of_row[part]; }),
      cuda::kWarpSize);
  if (cuda::lane_index() == 0) {
    merged[cuda::block_index()] = sums;
  }
}

}  // namespace

void sum_divergence_in_products(const CudaContext& context, const DivergenceProgram& program,
                                const HeadOperands& student, const HeadOperands& teacher) {
  const RowTile& tile = program.tile;
  const int rows = narrow(student.rows());
  const int tiles_in_row = narrow(ceil_div(student.classes(), hopper::kTileColumns));
  const int64_t tiles = int64_t{rows} * tiles_in_row;
  // In one piece, since the allocator may round each piece up by as much as the sums take.
  auto* runs = reinterpret_cast<Run*>(context.scratch.array<uint8_t>(2 * tiles * kStoredTileBytes));
  const int64_t runs_of_model = tiles * (hopper::kTileColumns / Run::kCount);
  auto* sums = reinterpret_cast<SoftmaxSums*>(runs + 2 * runs_of_model);
  const StoredTiles of_student{runs, sums, tiles_in_row};
  const StoredTiles of_teacher{runs + runs_of_model, sums + tiles, tiles_in_row};

  const hopper::Schedule schedule(context, rows, student.classes(),
                                  student.input.sizes[1] + teacher.input.sizes[1]);
  const auto kernel = hopper::multiply_both_with_epilogues<StoringEpilogue, StoringEpilogue>;
  cuda::launch(context, kernel, hopper::count_blocks(kernel, schedule), hopper::kProductBlock<2>,
               both_products(student, teacher, {}, schedule),
               StoringEpilogue{{teacher, tile.teacher_levels}, of_teacher, rows},
               StoringEpilogue{{student, tile.student_levels}, of_student, rows});
  cuda::launch(context, merge_softmaxes, rows, {2 * cuda::kWarpSize}, program, of_student,
               of_teacher);

  const Segments segments(rows, int64_t{tiles_in_row} * hopper::kTileColumns, kSegmentClasses,
                          Segments::kUnlimited);
  // The tiles' sums are done with, and a segment has at least one tile of each model.
  static_assert(sizeof(DivergenceSums) <= 2 * sizeof(SoftmaxSums));
  auto* parts = reinterpret_cast<DivergenceSums*>(sums);
  cuda::launch(context, sum_streamed_terms, segments.count(), {kTermThreads}, program, segments,
               of_student, of_teacher, parts);
  cuda::launch(context, merge_terms, rows, {cuda::kWarpSize}, parts, segments.per_line(),
               program.second + tile.first_row);
}

}  // namespace onepass::losses
