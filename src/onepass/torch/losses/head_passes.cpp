#include "onepass/torch/losses/head_passes.h"

#include "onepass/torch/losses/collectives.h"
#include "onepass/torch/losses/head_storage.h"
#include "onepass/torch/losses/head_walk.h"
#include "onepass/torch/ownership.h"

namespace onepass::ops {
namespace {

using at::Tensor;
using Padding = KeptStorage::Padding;

// The parts of one pass. What it allocates dies with it.
struct Pass {
  const HeadInputs& head;
  Call call;
  HeadRows rows;
  TileWalk walk;
  KeptStorage kept;

  explicit Pass(const HeadInputs& head)
      : head(head),
        call(head.layer.input.device()),
        rows(call, head.labels, head.rows),
        walk(head.layer, rows, product_scratch_bytes(head.room)),
        kept(head.kept, walk.sizes(), head.layer.precision) {}

  [[nodiscard]] int64_t spare_room() const { return head.room - head.kept.numel(); }
};

// The tile's part of the kept logits, or undefined if it lies past them.
Tensor kept_part(const Tensor& logits, Tile tile) {
  if (tile.classes.start >= logits.size(1)) {
    return {};
  }
  return logits.narrow(0, tile.rows.start, tile.rows.size)
      .narrow(1, tile.classes.start, tile.classes.size);
}

// Strategy::kKeepLogits

void keep_logits(Pass& pass, const ForwardObjective& objective) {
  const Tensor logits = pass.kept.take_logits(Padding::kCleared);
  const Sweep sweep = plan_sweeps(pass.walk.sizes(), {}, pass.spare_room()).front();
  LogitProduct product = pass.walk.product();
  TileBuffer buffer(pass.head.layer);
  for (const Tile tile : pass.walk.tiles(sweep, logits.size(1))) {
    const Tensor kept = kept_part(logits, tile);
    objective.summarize(product, tile, kept.defined() ? kept : buffer.for_tile(tile));
  }
}

// The kept logits stay as they are, for a second backward.
void differentiate_kept_logits(Pass& pass, const BackwardObjective& objective,
                               const GradientDestination& to) {
  const HeadSizes<int64_t>& sizes = pass.walk.sizes();
  const Tensor logits = pass.kept.take_logits(Padding::kAsItIs);
  const Wanted wanted = to.gradients.wanted();
  // Each rank has a part of the input's gradient, and they are added before the one rounding.
  const bool is_partial = !pass.head.group.empty() && wanted.input;
  GradientDestination own = to;
  if (is_partial) {
    own.gradients.input = pass.call.result({sizes.rows, sizes.hidden}, at::kFloat).tensor();
    own.positions = nullptr;
  }
  bool is_first_sweep = true;
  for (const Sweep& sweep : plan_sweeps(sizes, wanted, pass.spare_room())) {
    TileBuffer buffer(pass.head.layer);
    pass.walk.multiply_out(sweep, logits.size(1), own, [&](LogitProduct& product, Tile tile) {
      Tensor gradient = buffer.for_tile(tile);
      objective.differentiate(product, tile, kept_part(logits, tile), gradient, is_first_sweep);
      return gradient;
    });
    is_first_sweep = false;
  }
  if (is_partial) {
    sum_over_ranks(pass.head.group, own.gradients.input);
    store_rows(to.gradients.input, to.positions, own.gradients.input, nullptr);
  }
}

// Strategy::kKeepSums

void keep_sums(Pass& pass, const ForwardObjective& objective) {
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

void round_kept_sums(Pass& pass, const GradientDestination& to) {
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

void keep_logit_gradient(Pass& pass, const ForwardObjective& objective) {
  LogitProduct product = pass.walk.product();
  objective.summarize_with_gradient(product, pass.walk.whole(),
                                    pass.kept.take_logit_gradient(Padding::kCleared));
}

// In two sweeps, so that the first one's buffers are gone before the second needs any.
void multiply_out_kept_gradient(Pass& pass, const GradientDestination& to) {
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

void head_forward(const HeadInputs& head, const ForwardObjective& objective) {
  Pass pass(head);
  if (head.strategy != Strategy::kKeepLogits) {
    objective.choose_unit(pass.call);
  }
  if (head.rows.count > 0) {
    switch (head.strategy) {
      case Strategy::kKeepLogits:
        keep_logits(pass, objective);
        break;
      case Strategy::kKeepSums:
        keep_sums(pass, objective);
        break;
      case Strategy::kKeepLogitGradient:
        keep_logit_gradient(pass, objective);
        break;
    }
  }
  pass.kept.clear_the_rest();
}

void head_backward(const HeadInputs& head, BackwardObjective& objective,
                   const HeadGradients& gradients) {
  Pass pass(head);
  if (head.rows.count == 0) {
    for (const Tensor& gradient : {gradients.input, gradients.weight, gradients.bias}) {
      if (gradient.defined()) {
        gradient.zero_();
      }
    }
    return;
  }
  if (gradients.input.defined() && head.rows.is_packed) {
    gradients.input.zero_();
  }
  const GradientDestination to{gradients, pass.rows.packed_positions(),
                               objective.choose_scale(pass.call, head.strategy)};
  switch (head.strategy) {
    case Strategy::kKeepLogits:
      differentiate_kept_logits(pass, objective, to);
      break;
    case Strategy::kKeepSums:
      round_kept_sums(pass, to);
      break;
    case Strategy::kKeepLogitGradient:
      multiply_out_kept_gradient(pass, to);
      break;
  }
}

}  // namespace onepass::ops
