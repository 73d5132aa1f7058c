// What a team of GPU threads does to one segment of a row of logits, and how they merge their
// results.
#pragma once

#include "onepass/losses/cross_entropy.h"
#include "onepass/losses/logit_math.h"
#include "reduce.cuh"
#include "sweep.cuh"

namespace onepass::losses {

inline constexpr int kLoadsInFlight = 4;

// Ones, unless every class's weight is needed.
template <typename Kind, size_t kCount>
__device__ cuda::Floats<kCount> load_weights([[maybe_unused]] const float* weights,
                                             [[maybe_unused]] int offset) {
  cuda::Floats<kCount> values;
  if constexpr (Kind::kWeighted) {
    values = cuda::load_floats<kCount>(weights + offset);
  } else {
    values.fill(1);
  }
  return values;
}

template <typename Kind>
using ThreadSoftmax = RunningSoftmax<float, Kind::kWeighted, Kind::kDetailed>;

template <typename Softmax>
__device__ RowSummary summary_of(const Softmax& softmax, float target_logit) {
  return {softmax.max,  softmax.exp_sum,    softmax.weighted_sum,      softmax.weight_sum,
          target_logit, softmax.exp_moment, softmax.max_before_target, softmax.max_through_target};
}

// A segment in global memory, which each step reads once.
template <typename Kind>
struct SegmentLogits {
  using T = Kind::Element;

  const CrossEntropyInputs& inputs;
  Segment segment;
  const T* logits;  // the segment's first
  int target;       // from CrossEntropyInputs::locate
  cuda::Team team;

  // Of this thread's share.
  [[nodiscard]] __device__ RowSummary summarize() const {
    const typename Kind::Transform transform(inputs.labels.numbers());
    const bool holds_target = team.rank == 0 && target >= 0 && target < segment.length;
    const T stored_target = holds_target ? logits[target] : T{};
    ThreadSoftmax<Kind> softmax{transform.rate()};
    const auto absorb_all = [&](const auto& level_of) {
      cuda::sweep<kLoadsInFlight>(
          logits, logits, segment.length, team,
          [&]<size_t kCount>(int offset, cuda::Floats<kCount> values) {
            const cuda::Floats<kCount> weights = class_weights<kCount>(offset);
#pragma unroll
            for (float& value : values) {
              value = level_of(value);
            }
            softmax.absorb(values, weights, static_cast<float>(offset - target), 1,
                           static_cast<unsigned>(target - offset) < kCount);
          });
    };
    // The usual case has a loop of its own, with a tenth fewer instructions.
    if (transform.is_identity()) {
      absorb_all([](float stored) { return stored; });
    } else {
      absorb_all([&](float stored) { return transform(stored).level; });
    }
    if (!holds_target) {
      return summary_of(softmax, 0);
    }
    return summary_of(softmax,
                      transform(inputs.target_logit(segment.line, to_float(stored_target))).level);
  }

  __device__ void write_gradient(const LogitGradient& gradient, T* out) const {
    const typename Kind::Transform transform(inputs.labels.numbers());
    cuda::sweep<kLoadsInFlight>(
        logits, out, segment.length, team,
        [&]<size_t kCount>(int offset, cuda::Floats<kCount> values) {
          const cuda::Floats<kCount> weights = class_weights<kCount>(offset);
#pragma unroll
          for (int lane = 0; lane < int{kCount}; ++lane) {
            values[lane] =
                gradient.at<Kind>(transform, values[lane], weights[lane], target - offset == lane);
          }
          cuda::store_pack(out + offset, values);
        });
  }

  template <size_t kCount>
  [[nodiscard]] __device__ cuda::Floats<kCount> class_weights(int offset) const {
    return load_weights<Kind, kCount>(Kind::kWeighted ? inputs.class_weights(segment) : nullptr,
                                      offset);
  }
};

// Merges over each `width` neighbouring lanes, which all get the result. With the maximum found
// first, the sums need one rescaling and not one per step.
template <typename Kind>
__device__ RowSummary merge_lanes(const RowSummary& own, int width, float rate) {
  const auto largest = [&](float value) {
    return cuda::reduce_lanes(value, width, [](float a, float b) { return at_least(a, b); });
  };
  const auto total = [&](float value) { return cuda::reduce_lanes(value, width); };
  const RowSummary raised = raised_to(own, largest(own.max), rate);
  return {raised.max,
          total(raised.exp_sum),
          total(raised.weighted_sum),
          total(own.weight_sum),
          total(own.target_logit),
          Kind::kDetailed ? total(raised.exp_moment) : 0,
          Kind::kDetailed ? largest(own.max_before_target) : 0,
          Kind::kDetailed ? largest(own.max_through_target) : 0};
}

// The first warp gets the result. The whole block must call it, and only once.
template <typename Kind, int kThreads>
__device__ RowSummary merge_block(const RowSummary& own, float rate) {
  constexpr int kWarps = kThreads / cuda::kWarpSize;
  __shared__ std::array<RowSummary, kWarps> per_warp;
  const RowSummary of_warp = merge_lanes<Kind>(own, cuda::kWarpSize, rate);
  if (cuda::lane_index() == 0) {
    per_warp[cuda::warp_index()] = of_warp;
  }
  __syncthreads();
  return cuda::warp_index() == 0
             ? merge_lanes<Kind>(per_warp[cuda::lane_index() % kWarps], kWarps, rate)
             : of_warp;
}

}  // namespace onepass::losses
