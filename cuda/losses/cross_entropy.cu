// Cross-entropy on the GPU. Rows are cut into segments and a team of threads takes each, so a few
// wide rows and many narrow ones both fill the device.
#include <algorithm>
#include <bit>

#include "launch.cuh"
#include "onepass/losses/cross_entropy.h"
#include "onepass/losses/cross_entropy_math.h"
#include "reduce.cuh"
#include "sweep.cuh"

namespace onepass::losses {
namespace {

using cuda::Floats;

// Measured on an H100. Short segments keep the blocks that run together close in memory, and let
// faster multiprocessors take more of them; shorter still, a row's set-up begins to show.
constexpr int kThreads = 128;
constexpr int kLoadsInFlight = 4;
constexpr int64_t kForwardSegmentBytes = 32768;
constexpr int64_t kBackwardSegmentBytes = 16384;
constexpr int kRowThreads = 64;

// A team is the whole block, or else a warp or part of one.
class Teams {
 public:
  Teams(const RowsView<const void>& logits, int64_t segment_bytes, int64_t max_segments_per_row)
      : segments_(logits.rows, logits.columns, segment_bytes / size_of(logits.dtype),
                  max_segments_per_row) {
    const auto busy_threads = static_cast<uint64_t>(ceil_div(
        logits.columns * size_of(logits.dtype), int64_t{kLoadsInFlight} * cuda::kWidestAccess));
    const uint64_t size =
        busy_threads >= kThreads ? kThreads : std::min<uint64_t>(busy_threads, cuda::kWarpSize);
    size_log2_ = static_cast<int>(std::bit_width(size - 1));
  }

  [[nodiscard]] ONEPASS_INLINE const Segments& segments() const { return segments_; }
  [[nodiscard]] ONEPASS_INLINE int64_t blocks() const {
    return ceil_div(segments_.count() << size_log2_, kThreads);
  }
  [[nodiscard]] __device__ cuda::Team mine() const {
    return {1 << size_log2_, cuda::thread_index() & ((1 << size_log2_) - 1)};
  }
  // Past the last segment for the spare teams of the last block.
  [[nodiscard]] __device__ int64_t my_segment(int64_t block) const {
    return (block * kThreads + cuda::thread_index()) >> size_log2_;
  }

 private:
  Segments segments_;
  int size_log2_;
};

template <typename T, bool kCapped, bool kWeighted>
__device__ RowSummary summarize_share(const CrossEntropyInputs& inputs, Segment segment,
                                      cuda::Team team) {
  const T* logits = inputs.logits.row<T>(segment.line) + segment.start;
  const LogitTransform<kCapped> transform(inputs.options);
  RunningSoftmax<float> softmax;
  float weighted_sum = 0;
  float weight_sum = 0;
  cuda::sweep<kLoadsInFlight>(
      logits, logits, segment.length, team,
      [&]<size_t kCount>([[maybe_unused]] int offset, Floats<kCount> values) {
        Floats<kCount> weights{};
        if constexpr (kWeighted) {
          weights = cuda::load_floats<kCount>(inputs.class_weights + segment.start + offset);
        }
#pragma unroll
        for (size_t index = 0; index < kCount; ++index) {
          values[index] = transform(values[index]).value;
          if constexpr (kWeighted) {
            weighted_sum += weights[index] * values[index];
            weight_sum += weights[index];
          } else {
            weighted_sum += values[index];
          }
        }
        softmax.absorb(values);
      });
  return {softmax.max, softmax.exp_sum, weighted_sum, weight_sum};
}

template <typename T, bool kCapped, bool kWeighted>
__global__ void __launch_bounds__(kThreads)
    summarize_segments(const __grid_constant__ CrossEntropyInputs inputs, const Teams teams,
                       RowSummary* parts) {
  const cuda::Team team = teams.mine();
  const auto combine = [](const RowSummary& a, const RowSummary& b) { return merge(a, b); };
  const int64_t block = cuda::block_index();
  const int64_t index = teams.my_segment(block);
  const Segment segment = teams.segments()[index];
  // Idle teams go on to the shuffles, which their warp's other teams need them for.
  const bool is_idle = index >= teams.segments().count() || is_ignored(inputs, segment.line);
  RowSummary summary{};
  if (!is_idle) {
    summary = summarize_share<T, kCapped, kWeighted>(inputs, segment, team);
  }
  summary = team.size == kThreads ? cuda::reduce_block<kThreads>(summary, combine)
                                  : cuda::reduce_lanes(summary, team.size, combine);
  if (!is_idle && team.rank == 0) {
    parts[index] = summary;
  }
}

__global__ void __launch_bounds__(kRowThreads)
    finish_rows(const __grid_constant__ CrossEntropyInputs inputs, const RowSummary* parts,
                int64_t parts_per_row, float* loss, StateToWrite state, LossTotals* block_totals) {
  const int64_t block = cuda::block_index();
  const int64_t row = block * kRowThreads + cuda::thread_index();
  LossTotals totals{};
  if (row < inputs.logits.rows) {
    totals = finish_row(inputs, row, parts + row * parts_per_row, parts_per_row, loss, state);
  }
  totals = cuda::reduce_block<kRowThreads>(totals);
  if (cuda::thread_index() == 0) {
    block_totals[block] = totals;
  }
}

__global__ void __launch_bounds__(kThreads)
    finish_batch(Reduction reduction, const LossTotals* block_totals, int64_t count, float* loss,
                 StateToWrite state) {
  const LossTotals totals = cuda::sum_array<kThreads>(block_totals, count);
  if (cuda::thread_index() == 0) {
    finish_loss(reduction, totals, loss, state);
  }
}

template <typename T, bool kCapped, bool kWeighted>
__global__ void __launch_bounds__(kThreads)
    write_gradients(const __grid_constant__ CrossEntropyInputs inputs, const Teams teams,
                    StateToRead state, Upstream grad_loss,
                    const __grid_constant__ RowsView<void> grad_logits) {
  const cuda::Team team = teams.mine();
  const LogitTransform<kCapped> transform(inputs.options);
  const int64_t block = cuda::block_index();
  const int64_t index = teams.my_segment(block);
  if (index >= teams.segments().count()) {
    return;
  }
  const Segment segment = teams.segments()[index];
  T* out = grad_logits.row<T>(segment.line) + segment.start;
  if (is_ignored(inputs, segment.line)) {
    cuda::fill_with_zeros(out, segment.length, team);
    return;
  }
  const RowGradient gradient(inputs, state, grad_loss, segment.line);
  const int target =
      static_cast<int>(std::clamp<int64_t>(gradient.target - segment.start, -1, segment.length));
  cuda::sweep<kLoadsInFlight>(
      inputs.logits.row<T>(segment.line) + segment.start, out, segment.length, team,
      [&]<size_t kCount>(int offset, Floats<kCount> values) {
        Floats<kCount> weights{};
        if constexpr (kWeighted) {
          weights = cuda::load_floats<kCount>(inputs.class_weights + segment.start + offset);
        }
#pragma unroll
        for (int lane = 0; lane < int{kCount}; ++lane) {
          float share = kWeighted ? gradient.on_each * weights[lane] : gradient.on_each;
          if (target - offset == lane) {
            share += gradient.on_target;
          }
          values[lane] = gradient.at(transform, values[lane], share);
        }
        cuda::store_pack(out + offset, values);
      });
}

}  // namespace

void cross_entropy_forward(const CudaContext& context, const CrossEntropyInputs& inputs,
                           float* loss, const StateToWrite& state) {
  const Teams teams(inputs.logits, kForwardSegmentBytes, kMaxSegmentsPerRow);
  auto* parts = context.scratch.array<RowSummary>(teams.segments().count());
  with_variant(inputs, [&]<typename T>(T, auto capped, auto weighted) {
    cuda::launch(context, summarize_segments<T, capped.value, weighted.value>, teams.blocks(),
                 {kThreads}, inputs, teams, parts);
  });

  const int64_t row_blocks = ceil_div(inputs.logits.rows, kRowThreads);
  auto* block_totals = context.scratch.array<LossTotals>(row_blocks);
  cuda::launch(context, finish_rows, row_blocks, {kRowThreads}, inputs, parts,
               teams.segments().per_line(), loss, state, block_totals);
  cuda::launch(context, finish_batch, 1, {kThreads}, inputs.options.reduction, block_totals,
               row_blocks, loss, state);
}

void cross_entropy_backward(const CudaContext& context, const CrossEntropyInputs& inputs,
                            const StateToRead& state, const Upstream& grad_loss,
                            const RowsView<void>& grad_logits) {
  const Teams teams(inputs.logits, kBackwardSegmentBytes, Segments::kUnlimited);
  with_variant(inputs, [&]<typename T>(T, auto capped, auto weighted) {
    cuda::launch(context, write_gradients<T, capped.value, weighted.value>, teams.blocks(),
                 {kThreads}, inputs, teams, state, grad_loss, grad_logits);
  });
}

}  // namespace onepass::losses
