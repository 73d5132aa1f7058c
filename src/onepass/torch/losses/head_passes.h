// A head's forward and backward, over tensors that have been checked and allocated. Each follows
// the plan's strategy, and puts four parts together: the rows (head_rows.h), the storage that
// forward keeps (head_storage.h), the walk over tiles (head_walk.h) and the caller's objective
// (head_objective.h).
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>

#include "onepass/losses/labels.h"
#include "onepass/torch/losses/head_logits.h"
#include "onepass/torch/losses/head_objective.h"
#include "onepass/torch/losses/head_plan.h"
#include "onepass/torch/losses/head_products.h"
#include "onepass/torch/losses/head_rows.h"

namespace onepass::ops {

struct HeadInputs {
  LinearLayer layer;
  losses::Labels labels;  // they say which tokens are kept
  RowCount rows;
  Strategy strategy;
  int64_t room;
  at::Tensor kept;  // bytes that forward writes and backward reads
  Wanted planned;
  std::string group;  // the process group whose ranks share the classes, or empty
};

void head_forward(const HeadInputs& head, const ForwardObjective& objective);

void head_backward(const HeadInputs& head, BackwardObjective& objective,
                   const HeadGradients& gradients);

}  // namespace onepass::ops
