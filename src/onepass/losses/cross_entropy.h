// Cross-entropy's kernels. Forward reads the logits once; backward reads them once more and writes
// their gradient. docs/reference.md has the formula.
#pragma once

#include <cstdint>

#include "onepass/core/array_view.h"
#include "onepass/core/context.h"

namespace onepass::losses {

// Numbered as in ATen.
enum class Reduction : uint8_t { kNone, kMean, kSum };

struct CrossEntropyOptions {
  int64_t ignore_index = -100;
  Reduction reduction = Reduction::kMean;
  float label_smoothing = 0;
  float z_loss = 0;
  float softcap = 0;  // 0 for none
  float logit_scale = 1;
};

struct CrossEntropyInputs {
  RowsView<const void> logits;
  IndexView target;
  const float* class_weights = nullptr;
  CrossEntropyOptions options;
};

// All that a loss needs to know about some of a row's logits z, after scaling and capping.
// Summaries of a row's parts merge into the row's.
struct alignas(16) RowSummary {
  float max;
  float exp_sum;       // of exp(z - max)
  float weighted_sum;  // of class weight * z, for label smoothing
  float weight_sum;    // of class weights, when there are some and smoothing is on
};

// What the reduction multiplies each row's two terms by.
struct Normalizers {
  float cross_entropy;
  float z_loss;
};

// What forward leaves for backward.
template <typename Summary, typename Factors>
struct SavedState {
  Summary* summaries;  // one per row
  Factors* normalizers;
};
using StateToWrite = SavedState<RowSummary, Normalizers>;
using StateToRead = SavedState<const RowSummary, const Normalizers>;

// One float per row; a stride of 0 for a reduced loss.
using Upstream = StridedView<const void, 1>;

// `loss` has one value per row for Reduction::kNone, or else one. A target out of range gives NaN.
void cross_entropy_forward(const CpuContext& context, const CrossEntropyInputs& inputs, float* loss,
                           const StateToWrite& state);
void cross_entropy_forward(const CudaContext& context, const CrossEntropyInputs& inputs,
                           float* loss, const StateToWrite& state);

// `grad_logits` has the logits' shape and dtype, and may be the logits themselves.
void cross_entropy_backward(const CpuContext& context, const CrossEntropyInputs& inputs,
                            const StateToRead& state, const Upstream& grad_loss,
                            const RowsView<void>& grad_logits);
void cross_entropy_backward(const CudaContext& context, const CrossEntropyInputs& inputs,
                            const StateToRead& state, const Upstream& grad_loss,
                            const RowsView<void>& grad_logits);

}  // namespace onepass::losses
