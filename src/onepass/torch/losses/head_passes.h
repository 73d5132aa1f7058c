// The linear loss's forward and backward, over tensors that have been checked and allocated.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "onepass/losses/cross_entropy.h"
#include "onepass/torch/losses/head_plan.h"
#include "onepass/torch/losses/settings.h"

namespace onepass::ops {

// Which positions of the input get a row of logits.
struct HeadRows {
  int64_t count;
  bool is_packed;  // the kept tokens alone; otherwise every position, which then needs no copy
};

struct HeadInputs {
  at::Tensor input, weight, bias;  // the bias may be undefined
  losses::Labels labels;
  HeadRows rows;
  at::ScalarType precision;
  Strategy strategy;
  int64_t room;
  at::Tensor kept;  // bytes that forward writes and backward reads
  Wanted planned;
};

// Contiguous, with matrices as [rows, hidden]. Those that are not wanted are undefined.
struct HeadGradients {
  at::Tensor input, weight, bias;
  losses::NumberSlopes* number_slopes = nullptr;  // to add to, for each row; needs kKeepLogits
};

// Summarizes this rank's classes. `normalizers` is written unless the strategy is kKeepLogits.
void head_forward(const HeadInputs& head, const LossSettings& settings,
                  losses::RowSummary* summaries, losses::Normalizers* normalizers);

void head_backward(const HeadInputs& head, const LossSettings& settings,
                   const losses::GradientInputs& saved, const HeadGradients& gradients);

}  // namespace onepass::ops
