#include "onepass/losses/cross_entropy_simd.h"

#include <array>

#include "onepass/core/lanes.h"

namespace onepass::losses {
namespace {

// Registers that share one rescaling of the running sum.
constexpr int kBatch = 8;

template <typename T, bool kCapped, bool kWeighted>
RowSummary summarize_segment(const CrossEntropyInputs& inputs, Segment segment) {
  const T* logits = inputs.logits.row<T>(segment.line) + segment.start;
  const LogitTransform<kCapped> transform(inputs.options);
  RunningSoftmax<Lanes> softmax;
  Lanes weighted_sum = 0.0F;
  Lanes weight_sum = 0.0F;
  const auto tally = [&](Lanes values, int offset, int count) {
    if constexpr (kWeighted) {
      const Lanes weights = load(inputs.class_weights + segment.start + offset, count);
      weight_sum += weights;
      values = values * weights;
    }
    weighted_sum += values;
  };

  int done = 0;
  for (; segment.length - done >= kBatch * kLanes; done += kBatch * kLanes) {
    std::array<Lanes, kBatch> values;
    ONEPASS_UNROLL
    for (int index = 0; index < kBatch; ++index) {
      const int offset = done + index * kLanes;
      values[index] = transform(load(logits + offset)).value;
      tally(values[index], offset, kLanes);
    }
    softmax.absorb(values);
  }
  for (; done < segment.length; done += kLanes) {
    const int left = segment.length - done;
    const LaneMask is_class = lane_numbers() < static_cast<float>(left);
    const Lanes values = transform(load(logits + done, left)).value;
    tally(select(is_class, values, 0.0F), done, left);
    softmax.absorb(std::array{select(is_class, values, -kInfinity)});
  }

  const float max = max_of_lanes(softmax.max);
  return {max, sum_of_lanes(softmax.exp_sum * exp_from_max<Lanes>(softmax.max, max)),
          sum_of_lanes(weighted_sum), sum_of_lanes(weight_sum)};
}

template <typename T, bool kCapped, bool kWeighted>
void write_segment(const CrossEntropyInputs& inputs, Segment segment, const RowGradient gradient,
                   const RowsView<void>& grad_logits) {
  const T* logits = inputs.logits.row<T>(segment.line) + segment.start;
  T* out = grad_logits.row<T>(segment.line) + segment.start;
  const LogitTransform<kCapped> transform(inputs.options);
  const int64_t target = gradient.target - segment.start;
  for (int done = 0; done < segment.length; done += kLanes) {
    const int left = segment.length - done;
    Lanes share = gradient.on_each;
    if constexpr (kWeighted) {
      share = share * load(inputs.class_weights + segment.start + done, left);
    }
    if (static_cast<uint64_t>(target - done) < kLanes) {
      share += select(lane_numbers() == static_cast<float>(target - done), gradient.on_target, 0.0F);
    }
    store(out + done, gradient.at(transform, load(logits + done, left), share), left);
  }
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
