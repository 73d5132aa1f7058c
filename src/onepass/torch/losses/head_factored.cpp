#include "onepass/torch/losses/head_factored.h"

#include "onepass/torch/losses/collectives.h"
#include "onepass/torch/losses/head_factored_tile.h"

namespace onepass::ops {
namespace {
namespace factored {

using at::Tensor;
using Padding = KeptStorage::Padding;

Tensor rows_like_input(const HeadPass& pass, int64_t rows, at::ScalarType dtype) {
  return pass.call.result({rows, pass.walk.sizes().hidden}, dtype).tensor();
}

// What the rest of the logits give: other classes to the input's gradient, or other rows to the
// weight's.
struct Addends {
  Tensor input = {}, weight = {};  // NOLINT(readability-redundant-member-init): or GCC warns
};

// Backward's two products, for a tile whose exponentials were kept.
void multiply_out(const HeadPass& pass, const FactoredTile& tile, const Tensor& exponentials,
                  const HeadGradients& gradients, const Addends& addends) {
  const Range rows = tile.rows();
  const int64_t classes = exponentials.size(1);
  // Until it is finished, the input's gradient is the only room that the products need.
  const bool is_in_place = gradients.input.defined() && !pass.rows.is_packed() &&
                           gradients.input.scalar_type() == at::kBFloat16;
  const Tensor room = is_in_place ? gradients.input.narrow(0, rows.start, rows.size) : Tensor();
  const auto own_classes = [&](const Tensor& gradient) {
    return gradient.defined() ? gradient.narrow(0, 0, classes) : gradient;
  };
  tile.write_head_gradients(exponentials, room,
                            {{}, own_classes(gradients.weight), own_classes(gradients.bias)},
                            addends.weight);
  if (!gradients.input.defined()) {
    return;
  }
  // A part of the sum over classes can be far larger than the whole, and must not be rounded.
  const bool is_sharded = !pass.head.group.empty();
  const bool is_whole = !is_sharded && !addends.input.defined();
  const Tensor products =
      is_in_place && is_whole ? room : rows_like_input(pass, rows.size, at::kFloat);
  tile.multiply_by_weights(exponentials, pass.walk.product().weights({0, classes}), products);
  tile.finish_input(products, addends.input, is_sharded ? products : gradients.input);
  if (is_sharded) {
    sum_over_ranks(pass.head.group, products);
    store_rows(gradients.input, pass.rows.packed_positions(), products, nullptr);
  }
}

// Strategy::kKeepExponentials

// The classes whose exponentials did not fit. They are a head of their own, whose logits backward
// finds again.
struct OtherClasses {
  HeadLabels labels;
  TileWalk walk;

  OtherClasses(const HeadPass& pass, const HeadLabels& all, int64_t kept)
      : labels{all.labels, all.first_class + kept, all.precision, all.class_weights},
        walk(pass.head.layer.from_class(kept), pass.rows, pass.max_scratch_bytes()) {}
};

void keep_exponentials(HeadPass& pass, const HeadLabels& labels, const FactoredOutputs& outputs,
                       const std::function<void()>& finish_loss) {
  const auto [exponentials, origins] = pass.kept.take_exponentials(Padding::kCleared);
  const int64_t kept = exponentials.size(1);
  const bool has_others = kept < pass.walk.sizes().classes;
  if (has_others) {
    const OtherClasses others(pass, labels, kept);
    summarize_tiles(pass, others.walk, {},
                    CrossEntropyForward(others.labels, outputs.own_summaries, nullptr));
  }
  if (kept == 0) {
    finish_loss();
    return;
  }
  const FactoredTile tile(pass, labels, {pass.walk.whole().rows, {0, kept}}, origins,
                          {outputs.summaries, outputs.normalizers, {}});
  LogitProduct product = pass.walk.product();
  tile.exponentiate(product, exponentials, !has_others, outputs.own_summaries);
  finish_loss();
  tile.seal(exponentials);
}

// Writes their rows of the head's gradients, and returns their part of the input's, in float32.
Tensor differentiate_others(HeadPass& pass, const HeadLabels& labels,
                            const losses::GradientInputs& saved, int64_t kept,
                            const HeadGradients& gradients) {
  const OtherClasses others(pass, labels, kept);
  const auto from_kept = [&](const Tensor& gradient) {
    return gradient.defined() ? gradient.slice(0, kept) : gradient;
  };
  const HeadGradients own{
      gradients.input.defined() ? rows_like_input(pass, pass.rows.count(), at::kFloat) : Tensor(),
      from_kept(gradients.weight), from_kept(gradients.bias)};
  CrossEntropyBackward objective(others.labels, saved, nullptr);
  differentiate_tiles(pass, others.walk, {}, objective,
                      {own, nullptr, objective.choose_scale(pass.call, Strategy::kKeepLogits)});
  return own.input;
}

void multiply_out_exponentials(HeadPass& pass, const HeadLabels& labels,
                               const losses::GradientInputs& saved,
                               const HeadGradients& gradients) {
  const auto [exponentials, origins] = pass.kept.take_exponentials(Padding::kAsItIs);
  const int64_t kept = exponentials.size(1);
  if (kept == 0) {
    CrossEntropyBackward objective(labels, saved, nullptr);
    differentiate_kept_logits(pass, objective, gradients);
    return;
  }
  const Tensor of_others = kept < pass.walk.sizes().classes
                               ? differentiate_others(pass, labels, saved, kept, gradients)
                               : Tensor();
  multiply_out(pass,
               FactoredTile(pass, labels, {pass.walk.whole().rows, {0, kept}}, origins, saved),
               exponentials, gradients, {.input = of_others});
}

// Strategy::kKeepProducts

void keep_products(HeadPass& pass, const HeadLabels& labels, const FactoredOutputs& outputs) {
  const HeadSizes<int64_t>& sizes = pass.walk.sizes();
  const KeptProducts kept = pass.kept.take_products(pass.head.planned, Padding::kCleared);
  LogitProduct product = pass.walk.product();
  TileBuffer buffer(pass.head.layer);
  MatrixBuffer scaled(pass.head.layer.input.device(), at::kBFloat16);
  const Range classes{0, sizes.classes};
  for (const Range rows : split({0, sizes.rows}, chunk_rows(sizes, pass.spare_room()))) {
    const FactoredTile tile(pass, labels, {rows, classes}, kept.origins,
                            {outputs.summaries, outputs.normalizers, {}});
    const Tensor exponentials = buffer.for_tile({rows, classes});
    tile.exponentiate(product, exponentials, true, outputs.own_summaries);
    tile.seal(exponentials);
    const Tensor products =
        kept.sums.input.defined() ? kept.sums.input.narrow(0, rows.start, rows.size) : Tensor();
    // Until they are made, the products' room can hold the scaled inputs.
    const int64_t width = kept.sums.weight.defined() ? kept.sums.weight.size(1) : sizes.hidden;
    const bool has_room = products.defined() && width == sizes.hidden;
    tile.add_to_sums(exponentials,
                     has_room ? products : scaled.matrix(rows.size, width, padded_classes(width)),
                     kept.sums);
    if (products.defined()) {
      tile.multiply_by_weights(exponentials, product.weights(classes), products);
    }
  }
}

void finish_products(HeadPass& pass, const HeadLabels& labels, const losses::GradientInputs& saved,
                     const HeadGradients& gradients) {
  const KeptProducts kept = pass.kept.take_products(pass.head.planned, Padding::kAsItIs);
  const FactoredTile tile(pass, labels, pass.walk.whole(), kept.origins, saved);
  if (gradients.input.defined()) {
    tile.finish_input(kept.sums.input, {}, gradients.input);
  }
  tile.round_sums(kept.sums, gradients);
}

// Strategy::kKeepHalves

struct Halves {
  Tile earlier, later;

  Halves(const HeadPass& pass, const KeptHalves& kept)
      : earlier(pass.walk.whole()), later(earlier) {
    earlier.rows.size -= kept.exponentials.size(0);
    later.rows = {earlier.rows.size, kept.exponentials.size(0)};
  }
};

void keep_halves(HeadPass& pass, const HeadLabels& labels, const FactoredOutputs& outputs) {
  const KeptHalves kept = pass.kept.take_halves(pass.head.planned, Padding::kCleared);
  const Halves halves(pass, kept);
  const losses::GradientInputs saved{outputs.summaries, outputs.normalizers, {}};
  LogitProduct product = pass.walk.product();
  if (const int64_t rows = halves.earlier.rows.size; rows > 0) {
    const FactoredTile earlier(pass, labels, halves.earlier, kept.origins, saved);
    const Tensor exponentials = kept.exponentials.narrow(0, 0, rows);
    earlier.exponentiate(product, exponentials, true, outputs.own_summaries);
    earlier.seal(exponentials);
    earlier.write_weight_gradient(exponentials, kept.products, kept.of_weight);
    if (kept.products.defined()) {
      earlier.multiply_by_weights(exponentials, product.weights(halves.earlier.classes),
                                  kept.products);
    }
  } else {
    kept.of_weight.zero_();
  }
  const FactoredTile later(pass, labels, halves.later, kept.origins, saved);
  later.exponentiate(product, kept.exponentials, true, outputs.own_summaries);
  later.seal(kept.exponentials);
}

void finish_halves(HeadPass& pass, const HeadLabels& labels, const losses::GradientInputs& saved,
                   const HeadGradients& gradients) {
  const KeptHalves kept = pass.kept.take_halves(pass.head.planned, Padding::kAsItIs);
  const Halves halves(pass, kept);
  const FactoredTile later(pass, labels, halves.later, kept.origins, saved);
  multiply_out(pass, later, kept.exponentials, gradients, {.weight = kept.of_weight});
  if (gradients.input.defined() && halves.earlier.rows.size > 0) {
    later.with_rows(halves.earlier.rows, kept.origins)
        .finish_input(kept.products, {}, gradients.input);
  }
}

}  // namespace factored
}  // namespace

void factored_forward(const HeadInputs& head, const HeadLabels& labels,
                      const FactoredOutputs& outputs, const std::function<void()>& finish_loss) {
  HeadPass pass(head);
  if (chooses_unit(head.strategy)) {
    CrossEntropyForward(labels, nullptr, outputs.normalizers).choose_unit(pass.call);
  }
  if (head.rows.count == 0) {
    finish_loss();
  } else if (head.strategy == Strategy::kKeepProducts) {
    factored::keep_products(pass, labels, outputs);
    finish_loss();
  } else if (head.strategy == Strategy::kKeepHalves) {
    factored::keep_halves(pass, labels, outputs);
    finish_loss();
  } else {
    factored::keep_exponentials(pass, labels, outputs, finish_loss);
  }
  pass.kept.clear_the_rest();
}

void factored_backward(const HeadInputs& head, const HeadLabels& labels,
                       const losses::GradientInputs& saved, const HeadGradients& gradients) {
  HeadPass pass(head);
  if (!clear_unwritten(head, gradients)) {
    return;
  }
  if (saved.upstream.entropy.data != nullptr) {
    CrossEntropyBackward objective(labels, saved, nullptr);
    differentiate_kept_logits(pass, objective, gradients);
  } else if (head.strategy == Strategy::kKeepProducts) {
    factored::finish_products(pass, labels, saved, gradients);
  } else if (head.strategy == Strategy::kKeepHalves) {
    factored::finish_halves(pass, labels, saved, gradients);
  } else {
    factored::multiply_out_exponentials(pass, labels, saved, gradients);
  }
}

}  // namespace onepass::ops
