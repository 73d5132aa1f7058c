// Cross-entropy on the GPU. Rows are cut into segments and a team of threads takes each, so a few
// wide rows and many narrow ones both fill the device.
#include <algorithm>
#include <bit>

#include "launch.cuh"
#include "losses/segment.cuh"
#include "onepass/losses/cross_entropy.h"
#include "onepass/losses/token_math.h"
#include "reduce.cuh"

namespace onepass::losses {
namespace {

// Measured on an H100. Short segments keep the blocks that run together close in memory, and let
// faster multiprocessors take more of them; shorter still, a row's set-up begins to show.
constexpr int kThreads = 128;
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

template <typename Kind>
__device__ SegmentLogits<Kind> in_global_memory(const CrossEntropyInputs& inputs, Segment segment,
                                                int64_t target, cuda::Team team) {
  return {inputs, segment, inputs.logits.row<typename Kind::Element>(segment.line) + segment.start,
          inputs.locate(target, segment), team};
}

template <typename Kind>
__global__ void __launch_bounds__(kThreads)
    summarize_segments(const __grid_constant__ CrossEntropyInputs inputs, const Teams teams,
                       RowSummary* parts) {
  const cuda::Team team = teams.mine();
  const int64_t index = teams.my_segment(cuda::block_index());
  const Segment segment = teams.segments()[index];
  const int64_t token = index < teams.segments().count() ? inputs.token(segment.line) : kNoToken;
  const int64_t target = inputs.labels.target(token);
  // Idle teams go on to the shuffles, which their warp's other teams need them for.
  const bool is_idle = target == inputs.labels.options.ignore_index;
  RowSummary summary{};
  if (!is_idle) {
    summary = in_global_memory<Kind>(inputs, segment, target, team).summarize();
  }
  const float rate = typename Kind::Transform(inputs.labels.numbers()).rate();
  summary = team.size == kThreads ? merge_block<Kind, kThreads>(summary, rate)
                                  : merge_lanes<Kind>(summary, team.size, rate);
  if (!is_idle && team.rank == 0) {
    parts[index] = summary;
  }
}

__global__ void __launch_bounds__(kRowThreads)
    store_summaries(const __grid_constant__ CrossEntropyInputs inputs, const RowSummary* parts,
                    int64_t parts_per_row, bool is_first, RowSummary* summaries) {
  const int64_t row = cuda::block_index() * kRowThreads + cuda::thread_index();
  if (row < inputs.logits.rows) {
    store_summary(inputs, row, parts + row * parts_per_row, parts_per_row, is_first, summaries);
  }
}

__global__ void __launch_bounds__(kRowThreads)
    finish_tokens(const __grid_constant__ Labels labels, const RowSummary* parts,
                  int64_t parts_per_token, LossOutputs outputs, LossTotals* block_totals) {
  const int64_t block = cuda::block_index();
  const int64_t token = block * kRowThreads + cuda::thread_index();
  LossTotals totals{};
  if (token < labels.tokens) {
    totals = finish_token(labels, token, parts + token * parts_per_token, parts_per_token, outputs);
  }
  totals = cuda::reduce_block<kRowThreads>(totals);
  if (cuda::thread_index() == 0) {
    block_totals[block] = totals;
  }
}

__global__ void __launch_bounds__(kThreads)
    finish_totals(const __grid_constant__ Labels labels, const LossTotals* block_totals,
                  int64_t count, LossOutputs outputs) {
  const LossTotals totals = cuda::sum_array<kThreads>(block_totals, count);
  if (cuda::thread_index() == 0) {
    finish_batch(labels, totals, outputs);
  }
}

template <typename Kind>
__global__ void __launch_bounds__(kThreads)
    write_gradients(const __grid_constant__ CrossEntropyInputs inputs, const Teams teams,
                    const __grid_constant__ GradientInputs saved,
                    const __grid_constant__ RowsView<void> grad_logits) {
  const cuda::Team team = teams.mine();
  // From the end, which forward read last and the cache may still hold.
  const int64_t index = teams.my_segment(teams.blocks() - 1 - cuda::block_index());
  if (index >= teams.segments().count()) {
    return;
  }
  const Segment segment = teams.segments()[index];
  auto* out = grad_logits.row<typename Kind::Element>(segment.line) + segment.start;
  const int64_t token = inputs.token(segment.line);
  const int64_t target = inputs.labels.target(token);
  if (target == inputs.labels.options.ignore_index) {
    cuda::fill_with_zeros(out, segment.length, team);
    return;
  }
  in_global_memory<Kind>(inputs, segment, target, team)
      .write_gradient(gradient_of(inputs.labels, saved, token), out);
}

struct Parts {
  const RowSummary* summaries;
  int64_t per_row;
};

Parts summarize_parts(const CudaContext& context, const CrossEntropyInputs& inputs) {
  const Teams teams(inputs.logits, kForwardSegmentBytes, kMaxSegmentsPerRow);
  auto* parts = context.scratch.array<RowSummary>(teams.segments().count());
  with_variant(inputs, [&]<typename Kind>(Kind) {
    cuda::launch(context, summarize_segments<Kind>, teams.blocks(), {kThreads}, inputs, teams,
                 parts);
  });
  return {parts, teams.segments().per_line()};
}

void finish_from_parts(const CudaContext& context, const Labels& labels, Parts parts,
                       const LossOutputs& outputs) {
  const int64_t blocks = ceil_div(labels.tokens, kRowThreads);
  auto* block_totals = context.scratch.array<LossTotals>(blocks);
  cuda::launch(context, finish_tokens, blocks, {kRowThreads}, labels, parts.summaries,
               parts.per_row, outputs, block_totals);
  cuda::launch(context, finish_totals, 1, {kThreads}, labels, block_totals, blocks, outputs);
}

}  // namespace

void cross_entropy_forward(const CudaContext& context, const CrossEntropyInputs& inputs,
                           const LossOutputs& outputs) {
  finish_from_parts(context, inputs.labels, summarize_parts(context, inputs), outputs);
}

void summarize_tile(const CudaContext& context, const CrossEntropyInputs& inputs, bool is_first,
                    RowSummary* summaries) {
  const Parts parts = summarize_parts(context, inputs);
  cuda::launch(context, store_summaries, ceil_div(inputs.logits.rows, kRowThreads), {kRowThreads},
               inputs, parts.summaries, parts.per_row, is_first, summaries);
}

void finish_loss(const CudaContext& context, const Labels& labels, const LossOutputs& outputs) {
  finish_from_parts(context, labels, {outputs.summaries, 1}, outputs);
}

void cross_entropy_backward(const CudaContext& context, const CrossEntropyInputs& inputs,
                            const GradientInputs& saved, const RowsView<void>& grad_logits) {
  const Teams teams(inputs.logits, kBackwardSegmentBytes, Segments::kUnlimited);
  with_variant(inputs, [&]<typename Kind>(Kind) {
    cuda::launch(context, write_gradients<Kind>, teams.blocks(), {kThreads}, inputs, teams, saved,
                 grad_logits);
  });
}

}  // namespace onepass::losses
