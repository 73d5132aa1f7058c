#include "onepass/torch/losses/head_passes.h"

#include "onepass/torch/losses/collectives.h"

namespace onepass::ops {
namespace {

using at::Tensor;
using Padding = KeptStorage::Padding;

int64_t classes_in(const Tensor& logits) { return logits.defined() ? logits.size(1) : 0; }

// The tile's part of the kept logits, or undefined if it lies past them.
Tensor kept_part(const Tensor& logits, Tile tile) {
  if (tile.classes.start >= classes_in(logits)) {
    return {};
  }
  return logits.narrow(0, tile.rows.start, tile.rows.size)
      .narrow(1, tile.classes.start, tile.classes.size);
}

// Strategy::kKeepSums

void keep_sums(HeadPass& pass, const ForwardObjective& objective) {
  const HeadSizes<int64_t>& sizes = pass.walk.sizes();
  const Sweep sweep{pass.head.planned, false, chunk_rows(sizes, pass.spare_room()), sizes.classes};
  const GradientDestination sums{pass.kept.take_sums(pass.head.planned)};
  TileBuffer buffer(pass.head.layer);
  pass.walk.multiply_out(sweep, 0, sums, [&](LogitProduct& product, Tile tile) {
    Tensor gradient = buffer.for_tile(tile);
    objective.summarize_with_gradient(product, tile, gradient);
    return gradient;
  });
}

void round_kept_sums(HeadPass& pass, const GradientDestination& to) {
  const HeadGradients sums = pass.kept.take_sums(pass.head.planned);
  const Wanted wanted = to.gradients.wanted();
  if (wanted.input) {
    store_rows(to.gradients.input, to.positions, sums.input, to.scale);
  }
  if (wanted.weight) {
    store_rows(to.gradients.weight, nullptr, sums.weight, to.scale);
  }
  if (wanted.bias) {
    store_rows(to.gradients.bias, nullptr, sums.bias, to.scale);
  }
}

// Strategy::kKeepLogitGradient

void keep_logit_gradient(HeadPass& pass, const ForwardObjective& objective) {
  LogitProduct product = pass.walk.product();
  objective.summarize_with_gradient(product, pass.walk.whole(),
                                    pass.kept.take_logit_gradient(Padding::kCleared));
}

// In two sweeps, so that the first one's buffers are gone before the second needs any.
void multiply_out_kept_gradient(HeadPass& pass, const GradientDestination& to) {
  const HeadSizes<int64_t>& sizes = pass.walk.sizes();
  const Tensor gradient = pass.kept.take_logit_gradient(Padding::kAsItIs);
  const Wanted wanted = to.gradients.wanted();
  for (const Wanted part :
       {Wanted{.input = wanted.input}, Wanted{.weight = wanted.weight, .bias = wanted.bias}}) {
    pass.walk.multiply_out({part, false, sizes.rows, sizes.classes}, 0, to,
                           [&](LogitProduct&, Tile) -> const Tensor& { return gradient; });
  }
}

}  // namespace

void summarize_tiles(const HeadPass& pass, const TileWalk& walk, const Tensor& logits,
                     const ForwardObjective& objective) {
  if (walk.sizes().is_fused) {
    LogitProduct product = walk.product(summary_scratch_bytes(pass.spare_room()));
    for (const Tile tile : walk.tiles(plan_fused_summary(walk.sizes(), pass.spare_room()), 0)) {
      objective.summarize(product, tile, {});
    }
    return;
  }
  const Sweep sweep = plan_sweeps(walk.sizes(), {}, pass.spare_room()).front();
  LogitProduct product = walk.product();
  TileBuffer buffer(pass.head.layer);
  for (const Tile tile : walk.tiles(sweep, classes_in(logits))) {
    const Tensor kept = kept_part(logits, tile);
    objective.summarize(product, tile, kept.defined() ? kept : buffer.for_tile(tile));
  }
}

void differentiate_tiles(const HeadPass& pass, const TileWalk& walk, const Tensor& logits,
                         BackwardObjective& objective, GradientDestination to) {
  if (to.gradients.input.defined()) {
    to.correct_input = objective.plan_correction(walk.layer(), pass.rows);
  }
  bool is_first_sweep = true;
  for (const Sweep& sweep : plan_sweeps(walk.sizes(), to.gradients.wanted(), pass.spare_room())) {
    TileBuffer buffer(pass.head.layer);
    walk.multiply_out(sweep, classes_in(logits), to, [&](LogitProduct& product, Tile tile) {
      Tensor gradient = buffer.for_tile(tile);
      objective.differentiate(product, tile, kept_part(logits, tile), gradient, is_first_sweep);
      return gradient;
    });
    is_first_sweep = false;
  }
}

// The kept logits stay as they are, for a second backward.
void differentiate_kept_logits(HeadPass& pass, BackwardObjective& objective,
                               const HeadGradients& gradients) {
  const HeadSizes<int64_t>& sizes = pass.walk.sizes();
  const int64_t* positions = pass.rows.packed_positions();
  GradientDestination to{gradients, positions,
                         objective.choose_scale(pass.call, Strategy::kKeepLogits)};
  // Each rank has a part of the input's gradient, and they are added before the one rounding.
  const bool is_partial = !pass.head.group.empty() && gradients.input.defined();
  if (is_partial) {
    to.gradients.input = pass.call.result({sizes.rows, sizes.hidden}, at::kFloat).tensor();
    to.positions = nullptr;
  }
  differentiate_tiles(pass, pass.walk, pass.kept.take_logits(Padding::kAsItIs), objective, to);
  if (is_partial) {
    sum_over_ranks(pass.head.group, to.gradients.input);
    store_rows(gradients.input, positions, to.gradients.input, nullptr);
  }
}

bool clear_unwritten(const HeadInputs& head, const HeadGradients& gradients) {
  if (head.rows.count == 0) {
    for (const Tensor& gradient : {gradients.input, gradients.weight, gradients.bias}) {
      if (gradient.defined()) {
        gradient.zero_();
      }
    }
  } else if (gradients.input.defined() && head.rows.is_packed) {
    gradients.input.zero_();
  }
  return head.rows.count > 0;
}

void head_forward(const HeadInputs& head, const ForwardObjective& objective) {
  HeadPass pass(head);
  if (chooses_unit(head.strategy)) {
    objective.choose_unit(pass.call);
  }
  if (head.rows.count > 0) {
    if (head.strategy == Strategy::kKeepLogits) {
      summarize_tiles(pass, pass.walk, pass.kept.take_logits(Padding::kCleared), objective);
    } else if (head.strategy == Strategy::kKeepSums) {
      keep_sums(pass, objective);
    } else {
      keep_logit_gradient(pass, objective);
    }
  }
  pass.kept.clear_the_rest();
}

void head_backward(const HeadInputs& head, BackwardObjective& objective,
                   const HeadGradients& gradients) {
  HeadPass pass(head);
  if (!clear_unwritten(head, gradients)) {
    return;
  }
  if (head.strategy == Strategy::kKeepLogits) {
    differentiate_kept_logits(pass, objective, gradients);
    return;
  }
  const GradientDestination to{gradients, pass.rows.packed_positions(),
                               objective.choose_scale(pass.call, head.strategy)};
  if (head.strategy == Strategy::kKeepSums) {
    round_kept_sums(pass, to);
  } else {
    multiply_out_kept_gradient(pass, to);
  }
}

}  // namespace onepass::ops
