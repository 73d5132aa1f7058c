#include "onepass/losses/cross_entropy_simd.h"

#include <array>

#include "onepass/core/lanes.h"

namespace onepass::losses {
namespace {

// Summarizes logits that fill whole batches of `kBatch` V, but perhaps the last when that is 1.
// A batch shares one rescaling of the running sum.
template <typename V, int kBatch, bool kWeighted, typename T, bool kCapped>
RowSummary summarize_run(const T* logits, const float* weights, int begin, int end,
                         const LogitTransform<kCapped> transform) {
  RunningSoftmax<V> softmax;
  LaneSum weighted_sum;
  LaneSum weight_sum;
  for (int done = begin; done < end; done += kBatch * V::kCount) {
    std::array<V, kBatch> values;
    ONEPASS_UNROLL
    for (int index = 0; index < kBatch; ++index) {
      const int offset = done + index * V::kCount;
      const int count = kBatch > 1 ? V::kCount : end - offset;
      V value = transform(V::load(logits + offset, count)).value;
      values[index] = value;
      if (count < V::kCount) {
        const auto is_class = V::numbers() < static_cast<float>(count);
        values[index] = select(is_class, value, -kInfinity);
        value = select(is_class, value, 0.0F);
      }
      if constexpr (kWeighted) {
        const V weight = V::load(weights + offset, count);
        weight_sum += weight;
        value = value * weight;
      }
      weighted_sum += value;
    }
    softmax.absorb(values);
  }

  std::array<float, V::kCount> maxima;
  softmax.max.store(maxima.data());
  float max = -kLargestFinite;
  for (const float lane : maxima) {
    max = at_least(lane, max);  // a NaN is in the sum as well
  }
  LaneSum exp_sum;
  exp_sum += softmax.exp_sum * exp_from_max<V>(softmax.max, max);
  return {max, exp_sum.total(), weighted_sum.total(), weight_sum.total()};
}

template <typename T, bool kCapped, bool kWeighted>
RowSummary summarize_segment(const CrossEntropyInputs& inputs, Segment segment) {
  constexpr int kBatch = 4;
  const T* logits = inputs.logits.row<T>(segment.line) + segment.start;
  const float* weights = kWeighted ? inputs.class_weights + segment.start : nullptr;
  const LogitTransform<kCapped> transform(inputs.options);
  const int body = segment.length - segment.length % (kBatch * WideLanes::kCount);
  const RowSummary tail =
      summarize_run<NarrowLanes, 1, kWeighted>(logits, weights, body, segment.length, transform);
  return body == 0 ? tail
                   : merge(summarize_run<WideLanes, kBatch, kWeighted>(logits, weights, 0, body,
                                                                       transform),
                           tail);
}

template <typename T, bool kCapped, bool kWeighted>
void write_segment(const CrossEntropyInputs& inputs, Segment segment, const RowGradient gradient,
                   const RowsView<void>& grad_logits) {
  const T* logits = inputs.logits.row<T>(segment.line) + segment.start;
  T* out = grad_logits.row<T>(segment.line) + segment.start;
  const LogitTransform<kCapped> transform(inputs.options);
  const int64_t target = gradient.target - segment.start;
  for_each_lanes(segment.length, [&]<typename V>(const V&, int offset, auto count) {
    V share = gradient.on_each;
    if constexpr (kWeighted) {
      share = share * V::load(inputs.class_weights + segment.start + offset, count);
    }
    if (static_cast<uint64_t>(target - offset) < V::kCount) {
      share +=
          select(V::numbers() == static_cast<float>(target - offset), gradient.on_target, 0.0F);
    }
    gradient.at(transform, V::load(logits + offset, count), share).store(out + offset, count);
  });
}

}  // namespace

template <CpuIsa kIsa>
RowSummary CrossEntropyLoops<kIsa>::summarize(const CrossEntropyInputs& inputs, Segment segment) {
  RowSummary summary{};
  with_variant(inputs, [&]<typename T>(T, auto capped, auto weighted) {
    summary = summarize_segment<T, capped, weighted>(inputs, segment);
  });
  return summary;
}

template <CpuIsa kIsa>
void CrossEntropyLoops<kIsa>::write_gradient(const CrossEntropyInputs& inputs, Segment segment,
                                             const RowGradient& gradient,
                                             const RowsView<void>& grad_logits) {
  with_variant(inputs, [&]<typename T>(T, auto capped, auto weighted) {
    write_segment<T, capped, weighted>(inputs, segment, gradient, grad_logits);
  });
}

template struct CrossEntropyLoops<kThisIsa>;

}  // namespace onepass::losses
