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
#include "onepass/torch/losses/head_storage.h"
#include "onepass/torch/losses/head_walk.h"
#include "onepass/torch/ownership.h"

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

// The parts of one pass. What it allocates dies with it.
struct HeadPass {
  const HeadInputs& head;
  Call call;
  HeadRows rows;
  TileWalk walk;
  KeptStorage kept;

  explicit HeadPass(const HeadInputs& head)
      : head(head),
        call(head.layer.input.device()),
        rows(call, head.labels, head.rows),
        walk(head.layer, rows, max_scratch_bytes()),
        kept(head.kept, walk.sizes(), head.layer.precision) {}

  [[nodiscard]] int64_t spare_room() const { return head.room - head.kept.numel(); }
  [[nodiscard]] int64_t max_scratch_bytes() const { return product_scratch_bytes(head.room); }
};

// For the strategies that are not factored. head_factored.h has the others.
void head_forward(const HeadInputs& head, const ForwardObjective& objective);

void head_backward(const HeadInputs& head, BackwardObjective& objective,
                   const HeadGradients& gradients);

// The steps of kKeepLogits, which the factored strategies use for what they did not keep. `logits`
// has the walk's first classes, or is undefined.
void summarize_tiles(const HeadPass& pass, const TileWalk& walk, const at::Tensor& logits,
                     const ForwardObjective& objective);
void differentiate_tiles(const HeadPass& pass, const TileWalk& walk, const at::Tensor& logits,
                         BackwardObjective& objective, GradientDestination to);
void differentiate_kept_logits(HeadPass& pass, BackwardObjective& objective,
                               const HeadGradients& gradients);

// Zeroes the gradients where no row will write them. Returns whether there are any rows.
bool clear_unwritten(const HeadInputs& head, const HeadGradients& gradients);

}  // namespace onepass::ops
