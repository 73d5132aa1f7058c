#include "onepass/losses/cross_entropy_simd.h"

#include <array>

#include "onepass/core/lanes.h"

namespace onepass::losses {
namespace {

template <typename V>
float largest_lane(const V& values) {
  std::array<float, V::kCount> lanes;
  values.store(lanes.data());
  float largest = -kInfinity;
  for (const float lane : lanes) {
    largest = at_least(lane, largest);  // a NaN is in the sum as well
  }
  return largest;
}

template <typename V>
float sum_of_lanes(const V& values) {
  LaneSum sum;
  sum += values;
  return sum.total();
}

// Summarizes logits that fill whole batches of `kBatch` V, but perhaps the last when that is 1.
// A batch shares one rescaling of the running sum.
template <typename Kind, typename V, int kBatch>
RowSummary summarize_run(const typename Kind::Element* logits, const float* weights, int begin,
                         int end, int target, const typename Kind::Transform transform) {
  // Lanes past the end have a weight of 0.
  RunningSoftmax<V, Kind::kWeighted || kBatch == 1, Kind::kDetailed> softmax{transform.rate()};
  for (int done = begin; done < end; done += kBatch * V::kCount) {
    std::array<V, kBatch> levels;
    std::array<V, kBatch> class_weights;
    ONEPASS_UNROLL
    for (int index = 0; index < kBatch; ++index) {
      const int offset = done + index * V::kCount;
      const int count = kBatch > 1 ? V::kCount : end - offset;
      levels[index] = transform(V::load(logits + offset, count)).level;
      class_weights[index] = Kind::kWeighted ? V::load(weights + offset, count) : V(1.0F);
      if (count < V::kCount) {
        const auto is_class = V::numbers() < static_cast<float>(count);
        levels[index] = select(is_class, levels[index], -kInfinity);
        class_weights[index] = select(is_class, class_weights[index], 0.0F);
      }
    }
    softmax.absorb(levels, class_weights, V::numbers() + static_cast<float>(done - target),
                   V::kCount, static_cast<unsigned>(target - done) < kBatch * V::kCount);
  }

  const float max = largest_lane(softmax.max);
  softmax.raise_to(max);
  RowSummary summary{};
  summary.max = max;
  summary.exp_sum = sum_of_lanes(softmax.exp_sum);
  summary.weighted_sum = sum_of_lanes(softmax.weighted_sum);
  summary.weight_sum = sum_of_lanes(softmax.weight_sum);
  if constexpr (Kind::kDetailed) {
    summary.exp_moment = sum_of_lanes(softmax.exp_moment);
    summary.max_before_target = largest_lane(softmax.max_before_target);
    summary.max_through_target = largest_lane(softmax.max_through_target);
  }
  return summary;
}

template <typename Kind>
RowSummary summarize_segment(const CrossEntropyInputs& inputs, Segment segment, int target) {
  constexpr int kBatch = 4;
  const auto* logits = inputs.logits.row<typename Kind::Element>(segment.line) + segment.start;
  const float* weights = Kind::kWeighted ? inputs.class_weights(segment) : nullptr;
  const typename Kind::Transform transform(inputs.labels.numbers());
  const int body = segment.length - segment.length % (kBatch * WideLanes::kCount);
  RowSummary summary =
      summarize_run<Kind, NarrowLanes, 1>(logits, weights, body, segment.length, target, transform);
  if (body > 0) {
    summary =
        merge(summarize_run<Kind, WideLanes, kBatch>(logits, weights, 0, body, target, transform),
              summary, transform.rate());
  }
  if (target >= 0 && target < segment.length) {
    summary.target_logit =
        transform(inputs.target_logit(segment.line, to_float(logits[target]))).level;
  }
  return summary;
}

template <typename Kind>
void write_segment(const CrossEntropyInputs& inputs, Segment segment, int target,
                   const LogitGradient gradient, const RowsView<void>& grad_logits) {
  using T = Kind::Element;
  const T* logits = inputs.logits.row<T>(segment.line) + segment.start;
  T* out = grad_logits.row<T>(segment.line) + segment.start;
  const typename Kind::Transform transform(inputs.labels.numbers());
  for_each_lanes(segment.length, [&]<typename V>(const V&, int offset, auto count) {
    V weight = 1.0F;
    if constexpr (Kind::kWeighted) {
      weight = V::load(inputs.class_weights(segment) + offset, count);
    }
    const V stored = V::load(logits + offset, count);
    if (static_cast<unsigned>(target - offset) < V::kCount) {
      const auto is_target = V::numbers() == static_cast<float>(target - offset);
      gradient.at<Kind>(transform, stored, weight, is_target).store(out + offset, count);
    } else {
      gradient.at<Kind>(transform, stored, weight).store(out + offset, count);
    }
  });
}

}  // namespace

template <CpuIsa kIsa>
RowSummary CrossEntropyLoops<kIsa>::summarize(const CrossEntropyInputs& inputs, Segment segment,
                                              int target) {
  RowSummary summary{};
  with_variant(inputs, [&]<typename Kind>(Kind) {
    summary = summarize_segment<Kind>(inputs, segment, target);
  });
  return summary;
}

template <CpuIsa kIsa>
void CrossEntropyLoops<kIsa>::write_gradient(const CrossEntropyInputs& inputs, Segment segment,
                                             int target, const LogitGradient& gradient,
                                             const RowsView<void>& grad_logits) {
  with_variant(inputs, [&]<typename Kind>(Kind) {
    write_segment<Kind>(inputs, segment, target, gradient, grad_logits);
  });
}

template struct CrossEntropyLoops<kThisIsa>;

}  // namespace onepass::losses
