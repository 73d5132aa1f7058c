// Cross-entropy's kernels. They work on all of the logits or on a tile of them: some tokens, and a
// run of classes. docs/losses.md has the formula.
#pragma once

#include <algorithm>
#include <cstdint>

#include "onepass/core/array_view.h"
#include "onepass/core/context.h"
#include "onepass/losses/labels.h"

namespace onepass::losses {

struct CrossEntropyInputs {
  RowsView<const void> logits;
  Labels labels;
  const int64_t* tokens = nullptr;  // for each row, unless the rows are all the tokens in order
  int64_t first_class = 0;
  // For each row, unless null: its target's logit before rounding, which replaces the stored one.
  const float* target_logits = nullptr;

  [[nodiscard]] ONEPASS_INLINE float target_logit(int64_t row, float stored) const {
    return target_logits != nullptr ? target_logits[row] : stored;
  }
  [[nodiscard]] ONEPASS_INLINE int64_t token(int64_t row) const {
    return tokens != nullptr ? tokens[row] : row;
  }
  // Where the target is within the segment: -1 if before it, and its length if after.
  [[nodiscard]] ONEPASS_INLINE int locate(int64_t target, Segment segment) const {
    const int64_t start = first_class + segment.start;
    return static_cast<int>(std::clamp(target, start - 1, start + segment.length) - start);
  }
  [[nodiscard]] ONEPASS_INLINE const float* class_weights(Segment segment) const {
    return labels.class_weights + first_class + segment.start;
  }
};

// All that a loss needs to know about some of a token's logits. Summaries of the parts merge into
// that of the whole. logit_math.h explains levels and powers.
//
// The sums of exponentials leave the target out. Where it has nearly all of the probability, the
// loss and the gradient come from the little that is left, which adding it would round away.
struct alignas(16) RowSummary {
  float max;           // the largest level
  float exp_sum;       // of 2^power
  float weighted_sum;  // of class weight * power, for label smoothing
  float weight_sum;    // of those weights, which are 1 unless Labels::reads_all_weights
  float target_logit;  // its level, or 0 in a part that lacks the target
  // The rest are found only for a detailed loss.
  float exp_moment;  // the sum of power * 2^power
  float max_before_target;
  float max_through_target;
};

// What each of a token's terms is multiplied by, in multiples of `unit`.
struct Normalizers {
  float cross_entropy;
  float z_loss;
  float entropy = 1;
  float unit = 1;
};

struct TokenCounts {
  int64_t kept;
  int64_t correct;
};

struct LossDetails {
  float entropy;  // the mean over kept tokens
  float z_loss;   // its part of the loss
};

// What trainers log about each token, without class weights. An ignored one has zeros.
struct TokenDetails {
  float is_correct;  // 1 or 0
  float mean_logit;  // of z
};

// All but `loss` and `summaries` may be null.
struct LossOutputs {
  float* loss;            // one per token for Reduction::kNone, or else one
  RowSummary* summaries;  // one per token
  Normalizers* normalizers = nullptr;
  float* entropies = nullptr;  // one per token
  TokenCounts* counts = nullptr;
  LossDetails* details = nullptr;
  TokenDetails* token_details = nullptr;
};

// One float per token, with a stride of 0 for a reduced loss.
struct Upstream {
  StridedView<const void, 1> loss = {};     // 1 if null
  StridedView<const void, 1> entropy = {};  // 0 if null

  [[nodiscard]] ONEPASS_INLINE float of_loss(int64_t token) const {
    return loss.data != nullptr ? loss.as<float>()[token * loss.strides[0]] : 1.0F;
  }
  [[nodiscard]] ONEPASS_INLINE float of_entropy(int64_t token) const {
    return entropy.data != nullptr ? entropy.as<float>()[token * entropy.strides[0]] : 0.0F;
  }
};

struct GradientInputs {
  const RowSummary* summaries;
  const Normalizers* normalizers;
  Upstream upstream;
};

// From all of the logits, read once. A target out of range gives NaN.
void cross_entropy_forward(const CpuContext& context, const CrossEntropyInputs& inputs,
                           const LossOutputs& outputs);
void cross_entropy_forward(const CudaContext& context, const CrossEntropyInputs& inputs,
                           const LossOutputs& outputs);

// The same in steps. This one stores a tile's summaries, or merges them into those of earlier
// tiles.
void summarize_tile(const CpuContext& context, const CrossEntropyInputs& inputs, bool is_first,
                    RowSummary* summaries);
void summarize_tile(const CudaContext& context, const CrossEntropyInputs& inputs, bool is_first,
                    RowSummary* summaries);

// This one goes on from `outputs.summaries`.
void finish_loss(const CpuContext& context, const Labels& labels, const LossOutputs& outputs);
void finish_loss(const CudaContext& context, const Labels& labels, const LossOutputs& outputs);

// `grad_logits` has the logits' shape and dtype, and may be the logits themselves.
void cross_entropy_backward(const CpuContext& context, const CrossEntropyInputs& inputs,
                            const GradientInputs& saved, const RowsView<void>& grad_logits);
void cross_entropy_backward(const CudaContext& context, const CrossEntropyInputs& inputs,
                            const GradientInputs& saved, const RowsView<void>& grad_logits);

// summarize_tile and cross_entropy_backward in one read and one write, for an upstream gradient of
// 1. The tile must have every class, in rows that start on a multiple of 16 bytes.
void summarize_with_gradient(const CpuContext& context, const CrossEntropyInputs& inputs,
                             const Normalizers* normalizers, RowSummary* summaries,
                             const RowsView<void>& grad_logits);
void summarize_with_gradient(const CudaContext& context, const CrossEntropyInputs& inputs,
                             const Normalizers* normalizers, RowSummary* summaries,
                             const RowsView<void>& grad_logits);

}  // namespace onepass::losses
