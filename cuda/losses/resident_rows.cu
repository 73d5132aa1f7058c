// A row's summary and its gradient in one read and one write.
//
// The gradient needs the whole row's sum, and a row is larger than a multiprocessor's memory. So a
// cluster of blocks holds it, a segment in each block's shared memory, and they swap summaries.
//
// This runs between matrix products, whose power draw has lowered the clock. It keeps up
// with memory then only by being sparing with instructions: one warp does all that is per row.
#include <algorithm>
#include <bit>

#include "cluster.cuh"
#include "launch.cuh"
#include "losses/segment.cuh"
#include "onepass/losses/token_math.h"

namespace onepass::losses {
namespace {

// Measured on an H100. A block that waits for its cluster moves nothing, so several must fit in a
// multiprocessor.
constexpr int kThreads = 256;
constexpr int64_t kSegmentBytes = 64 << 10;
constexpr int64_t kMaxSegmentBytes = 96 << 10;
constexpr int kMaxClusterBlocks = 8;
constexpr int64_t kGranule =
    64;  // logits, so that segments start on a cache line if their row does

// A segment in shared memory. It is cheap to read again, so its maximum is found first.
template <typename Kind>
struct HeldSegment {
  using T = Kind::Element;
  static constexpr int kPerPack = cuda::kPackElements<T>;
  using Wide = cuda::Pack<T, kPerPack>;

  const T* logits;
  int length;
  const float* weights;
  Kind::Transform transform;

  // Calls `visit(offset, Pack<T, N>)` for this thread's share, with N a whole pack or 1.
  template <typename Visit>
  __device__ void for_each(const Visit& visit) const {
    const int packs = length / kPerPack;
#pragma unroll 4
    for (int pack = cuda::thread_index(); pack < packs; pack += kThreads) {
      visit(pack * kPerPack, Wide(reinterpret_cast<const Wide*>(logits)[pack]));
    }
    if (const int edge = packs * kPerPack + cuda::thread_index(); edge < length) {
      visit(edge, std::bit_cast<cuda::Pack<T, 1>>(logits[edge]));
    }
  }

  // The stored logit that the transform makes largest. Never an infinity that it makes smallest.
  template <bool kIsRising>
  [[nodiscard]] __device__ float find_leader() const {
    float leader = kIsRising ? -kLargestFinite : kLargestFinite;
    for_each([&](int, const auto& pack) {
      const float own = pack.template extreme<kIsRising>();
      leader = kIsRising ? fmaxf(leader, own) : fminf(leader, own);
    });
    return leader;
  }

  // Of this thread's share, less the target's logit.
  [[nodiscard]] __device__ RowSummary summarize(int target) const {
    const float leader = transform.is_rising() ? find_leader<true>() : find_leader<false>();
    ThreadSoftmax<Kind> softmax{transform.rate(),
                                at_least(transform(leader).level, -kLargestFinite)};
    for_each([&]<size_t kCount>(int offset, const cuda::Pack<T, kCount>& pack) {
      cuda::Floats<kCount> levels = pack.to_floats();
#pragma unroll
      for (float& level : levels) {
        level = transform(level).level;
      }
      softmax.observe(levels, load_weights<Kind, kCount>(weights, offset),
                      static_cast<float>(offset - target), 1,
                      static_cast<unsigned>(target - offset) < kCount);
    });
    return summary_of(softmax, 0);
  }

  __device__ void write_gradient(const LogitGradient gradient, int target, T* out) const {
    const auto write = [&]<size_t kCount>(int offset, const cuda::Pack<T, kCount>& pack,
                                          bool is_target) {
      cuda::Floats<kCount> values = pack.to_floats();
      const cuda::Floats<kCount> class_weights = load_weights<Kind, kCount>(weights, offset);
#pragma unroll
      for (size_t index = 0; index < kCount; ++index) {
        values[index] =
            gradient.at<Kind>(transform, values[index], class_weights[index], is_target);
      }
      cuda::store_pack(out + offset, values);
    };
    for_each([&](int offset, const auto& pack) { write(offset, pack, false); });
    // The thread that wrote the target's entry writes it again, which spares the loop a test.
    const int body = length / kPerPack * kPerPack;
    const int owner = target < body ? target / kPerPack % kThreads : target - body;
    if (target >= 0 && target < length && owner == cuda::thread_index()) {
      write(target, std::bit_cast<cuda::Pack<T, 1>>(logits[target]), true);
    }
  }
};

struct ResidentRows {
  CrossEntropyInputs inputs;
  const Normalizers* normalizers;
  RowSummary* summaries;
  RowsView<void> grad_logits;
  int blocks;          // in a cluster, a power of two
  int segment_length;  // but for the last ones, which may be short or empty
};

// What a block's first thread finds out for the others.
struct RowFacts {
  void* out;
  int64_t token;
  int target;
  bool is_ignored;
  TokenGradient token_gradient;
  LogitGradient gradient;
};

template <typename Kind>
__device__ void differentiate_row(const ResidentRows& work) {
  using T = Kind::Element;
  extern __shared__ __align__(128) uint4 held[];
  __shared__ std::array<RowSummary, kMaxClusterBlocks> per_block;
  __shared__ cuda::Arrival logits_arrival, summaries_arrival;
  __shared__ RowFacts facts;

  const CrossEntropyInputs& inputs = work.inputs;
  const Labels& labels = inputs.labels;
  const int rank = cuda::rank_in_cluster();
  const int columns = static_cast<int>(inputs.logits.columns);  // as they fit in shared memory
  const int start = std::min(rank * work.segment_length, columns);
  const Segment segment{cuda::cluster_index(), start,
                        std::min(columns - start, work.segment_length)};

  // A fetch moves whole packs, and must not reach into the padding, which nothing has written.
  // The last threads bring the rest, as the first is busy.
  const int body = segment.length / cuda::kPackElements<T> * cuda::kPackElements<T>;
  if (const int edge = body + kThreads - 1 - cuda::thread_index(); edge < segment.length) {
    reinterpret_cast<T*>(held)[edge] = inputs.logits.row<T>(segment.line)[start + edge];
  }
  if (cuda::thread_index() == 0) {
    const int bytes = body * int{sizeof(T)};
    logits_arrival.open(bytes);
    if (bytes > 0) {
      logits_arrival.fetch(held, inputs.logits.row<T>(segment.line) + start, bytes);
    }
    summaries_arrival.open(work.blocks > 1 ? work.blocks * int{sizeof(RowSummary)} : 0);
    facts.out = work.grad_logits.row<T>(segment.line) + start;
    facts.token = inputs.token(segment.line);
    facts.target = inputs.locate(labels.target(facts.token), segment);
    facts.is_ignored = labels.is_ignored(facts.token);
    if (!facts.is_ignored) {
      facts.token_gradient =
          TokenGradient(labels, *work.normalizers, {}, facts.token, labels.numbers().logit_scale);
    }
  }
  __syncthreads();
  T* out = static_cast<T*>(facts.out);
  __builtin_assume(__isGlobal(out));
  if (facts.is_ignored) {
    logits_arrival.wait();
    cuda::fill_with_zeros(out, segment.length, {kThreads, cuda::thread_index()});
    return;
  }
  cuda::announce_to_cluster();
  const HeldSegment<Kind> own{reinterpret_cast<const T*>(held), segment.length,
                              Kind::kWeighted ? inputs.class_weights(segment) : nullptr,
                              typename Kind::Transform(labels.numbers())};
  const float rate = own.transform.rate();
  const int target = facts.target;
  logits_arrival.wait();
  RowSummary summary = merge_block<Kind, kThreads>(own.summarize(target), rate);
  cuda::wait_for_cluster();

  if (cuda::warp_index() == 0) {
    if (target >= 0 && target < segment.length) {
      summary.target_logit =
          own.transform(inputs.target_logit(segment.line, to_float(own.logits[target]))).level;
    }
    if (work.blocks > 1) {
      if (cuda::lane_index() < work.blocks) {
        summaries_arrival.send(cuda::lane_index(), &per_block[rank], summary);
      }
      summaries_arrival.wait();
      summary =
          merge_lanes<Kind>(per_block[cuda::lane_index() & (work.blocks - 1)], work.blocks, rate);
    }
    if (cuda::lane_index() == 0) {
      facts.gradient = facts.token_gradient.with(labels, summary);
      if (rank == 0) {
        work.summaries[facts.token] = summary;
      }
    }
  }
  __syncthreads();
  own.write_gradient(facts.gradient, target, out);
}

template <typename Kind>
__global__ void __launch_bounds__(kThreads)
    differentiate_resident_rows([[maybe_unused]] const __grid_constant__ ResidentRows work) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
  differentiate_row<Kind>(work);
#endif
}

}  // namespace

void summarize_with_gradient(const CudaContext& context, const CrossEntropyInputs& inputs,
                             const Normalizers* normalizers, RowSummary* summaries,
                             const RowsView<void>& grad_logits) {
  const RowsView<const void>& logits = inputs.logits;
  const int64_t element_size = size_of(logits.dtype);
  const auto wanted =
      std::bit_ceil<uint64_t>(ceil_div(logits.columns * element_size, kSegmentBytes));
  const int blocks = static_cast<int>(std::min<uint64_t>(wanted, kMaxClusterBlocks));
  const int64_t length = ceil_div(logits.columns, blocks * kGranule) * kGranule;
  bool is_done = false;
  if (length * element_size <= kMaxSegmentBytes) {
    const cuda::BlockShape block{kThreads, narrow(length * element_size), blocks};
    with_variant(inputs, [&]<typename Kind>(Kind) {
      is_done = cuda::can_run_cluster(differentiate_resident_rows<Kind>, block);
      if (is_done) {
        cuda::launch(
            context, differentiate_resident_rows<Kind>, logits.rows * blocks, block,
            ResidentRows{inputs, normalizers, summaries, grad_logits, blocks, narrow(length)});
      }
    });
  }
  // Older GPUs, and wider rows, read the logits twice.
  if (!is_done) {
    summarize_tile(context, inputs, true, summaries);
    cross_entropy_backward(context, inputs, {summaries, normalizers, {}}, grad_logits);
  }
}

}  // namespace onepass::losses
