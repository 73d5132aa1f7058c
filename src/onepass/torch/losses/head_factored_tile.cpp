#include "onepass/torch/losses/head_factored_tile.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/sum.h>

#include <utility>

#include "onepass/torch/ownership.h"

namespace onepass::ops {
namespace {

at::Tensor sum_of_rows(const at::Tensor& matrix, losses::RowSum step) {
  Call call(matrix.device());
  const Result sums = call.result({1, matrix.size(-1)}, at::kFloat);
  step.matrix = call.read_rows(matrix);
  step.sums = sums.data<float>();
  call.run_on_gpu([&](const auto& context) { losses::sum_rows(context, step); });
  return sums.tensor();
}

}  // namespace

FactoredTile::FactoredTile(const HeadPass& pass, const HeadLabels& labels, Tile tile,
                           const at::Tensor& origins, const losses::GradientInputs& saved,
                           at::Tensor weight_sums)
    : pass_(pass),
      labels_(labels),
      tile_(tile),
      origins_(matrix_in(origins, tile.rows.start * kOriginBytes, at::kFloat, tile.rows.size,
                         origins.size(1), origins.size(1))),
      call_(origins.device()),
      rows_{labels.labels,
            pass.rows.tokens() + tile.rows.start,
            tile.rows.size,
            labels.first_class,
            tile.classes.size,
            call_.read_floats<losses::RowOrigin>(origins_),
            saved},
      weight_sums_(std::move(weight_sums)) {}

FactoredTile FactoredTile::with_rows(Range rows, const at::Tensor& origins) const {
  return {pass_, labels_, {rows, tile_.classes}, origins, rows_.saved, weight_sums_};
}

void FactoredTile::exponentiate(LogitProduct& product, const at::Tensor& exponentials,
                                bool is_first, losses::RowSummary* summaries) const {
  product.run_on_operands(
      tile_, labels_.labels, labels_.first_class,
      [&](const auto& context, const losses::HeadTile& operands) {
        losses::summarize_product(
            context, operands, is_first, summaries,
            {Call::write_rows(exponentials), Call::write_rows(origins_).as<losses::RowOrigin>()},
            exponentials_scratch_bytes(pass_.head.room));
      });
}

void FactoredTile::seal(const at::Tensor& exponentials) const {
  Call(exponentials.device()).run_on_gpu([&](const auto& context) {
    losses::seal_targets(context, rows_, Call::write_rows(exponentials));
  });
}

const float* FactoredTile::smoothing_weights() const {
  return labels_.labels.reads_all_weights() ? labels_.labels.class_weights + labels_.first_class
                                            : nullptr;
}

at::Tensor FactoredTile::smoothing_weight_tensor() const {
  return labels_.labels.reads_all_weights()
             ? as_float32(labels_.class_weights.narrow(0, labels_.first_class, tile_.classes.size))
             : at::Tensor();
}

FactoredTile::Smoothing FactoredTile::find_smoothing(Wanted wanted) const {
  if (!labels_.labels.may_smooth() || (!wanted.weight && !wanted.bias)) {
    return {};
  }
  Call call(origins_.device());
  const Result on_each = call.result({rows_.rows}, at::kFloat);
  call.run_on_gpu([&](const auto& context) {
    losses::scale_inputs(context, rows_, {.on_each = on_each.data<float>()});
  });
  const losses::RowSum inputs{.rows = rows_.rows,
                              .positions = pass_.rows.positions() + tile_.rows.start,
                              .weights = on_each.data<float>()};
  return {wanted.weight ? sum_of_rows(pass_.head.layer.input, inputs).view(-1) : at::Tensor(),
          wanted.bias ? at::sum(on_each.tensor()) : at::Tensor()};
}

void FactoredTile::multiply_by_inputs(const at::Tensor& exponentials, const at::Tensor& scratch,
                                      const HeadGradients& to, ProductOptions options) const {
  if (!to.weight.defined() && !to.bias.defined()) {
    return;
  }
  Call call(exponentials.device());
  const Result on_rows = call.result_if(to.bias.defined(), {rows_.rows}, at::kFloat);
  losses::ScaledInputs step{.positions = pass_.rows.positions() + tile_.rows.start,
                            .on_rows = on_rows.data<float>()};
  if (to.weight.defined()) {
    step.input = call.read_rows(pass_.head.layer.input);
    step.scaled = Call::write_rows(scratch);
  }
  call.run_on_gpu([&](const auto& context) { losses::scale_inputs(context, rows_, step); });
  if (to.weight.defined()) {
    const at::Tensor addend = options.addend;
    options.max_scratch_bytes = pass_.max_scratch_bytes();
    for (const Range part : product_parts(tile_.classes, at::kBFloat16)) {
      options.addend = addend.defined() ? addend.narrow(0, part.start, part.size) : addend;
      multiply(to.weight.narrow(0, part.start, part.size),
               exponentials.narrow(1, part.start, part.size).t(), scratch, options);
    }
  }
  if (to.bias.defined()) {
    const at::Tensor sums =
        sum_of_rows(exponentials, {.rows = rows_.rows, .weights = step.on_rows});
    options.adds ? to.bias.add_(sums) : to.bias.copy_(sums);
  }
}

void FactoredTile::write_weight_gradient(const at::Tensor& exponentials, const at::Tensor& scratch,
                                         const at::Tensor& gradient,
                                         const at::Tensor& earlier) const {
  const int64_t hidden = pass_.walk.sizes().hidden;
  const int64_t width = gradient.size(1);
  const Smoothing smoothing = find_smoothing({.weight = true, .bias = width > hidden});
  at::Tensor each = smoothing.weight;
  if (smoothing.bias.defined()) {
    each = at::cat({each, smoothing.bias.expand({width - hidden})});
  }
  each = each.defined() ? each.to(gradient.scalar_type()) : each;
  const at::Tensor weights = smoothing_weight_tensor();
  multiply_by_inputs(exponentials,
                     scratch.defined() && scratch.size(1) == width
                         ? scratch
                         : MatrixBuffer(gradient.device(), at::kBFloat16)
                               .matrix(rows_.rows, width, padded_classes(width)),
                     {{}, gradient, {}},
                     {.bias = weights.defined() ? at::Tensor() : each,
                      .addend = earlier,
                      .addend_scale = rows_.saved.upstream.loss.as<float>()});
  if (weights.defined()) {
    gradient.addr_(weights.to(each.scalar_type()), each);
  }
}

void FactoredTile::write_bias_gradient(const at::Tensor& exponentials,
                                       const at::Tensor& gradient) const {
  const at::Tensor sums = call_.result({1, tile_.classes.size}, at::kFloat).tensor();
  multiply_by_inputs(exponentials, {}, {{}, {}, sums}, {});
  if (const at::Tensor each = find_smoothing({.bias = true}).bias; each.defined()) {
    const at::Tensor weights = smoothing_weight_tensor();
    sums.add_(weights.defined() ? weights * each : each);
  }
  store_rows(gradient, nullptr, sums, nullptr);
}

// A bias's column costs a copy of the weight's gradient, and spares a pass over the exponentials.
bool FactoredTile::joins_bias(const HeadGradients& to, const at::Tensor& earlier) const {
  const HeadSizes<int64_t>& sizes = pass_.walk.sizes();
  if (earlier.defined()) {
    return earlier.size(1) > sizes.hidden;
  }
  const int64_t width = sizes.hidden + kBiasColumns;
  return to.weight.defined() && to.bias.defined() && rows_.rows > 4 * width &&
         (tile_.classes.size * (to.weight.scalar_type() == at::kBFloat16 ? 2 : 4) +
          rows_.rows * 2) *
                 width <=
             pass_.spare_room();
}

void FactoredTile::write_head_gradients(const at::Tensor& exponentials, const at::Tensor& scratch,
                                        const HeadGradients& to, const at::Tensor& earlier) const {
  if (!to.weight.defined() && !to.bias.defined()) {
    return;
  }
  const int64_t hidden = pass_.walk.sizes().hidden;
  const bool is_joined = joins_bias(to, earlier);
  // A product of bfloat16 has no result in float16, which autocast can ask for.
  if (is_joined || (to.weight.defined() && to.weight.scalar_type() == at::kHalf)) {
    const bool is_narrow = earlier.defined() || to.weight.scalar_type() == at::kBFloat16;
    const at::Tensor both =
        call_
            .result({tile_.classes.size, hidden + (is_joined ? kBiasColumns : 0)},
                    is_narrow ? at::kBFloat16 : at::kFloat)
            .tensor();
    write_weight_gradient(exponentials, scratch, both, earlier);
    if (to.weight.defined()) {
      store_rows(to.weight, nullptr, both.narrow(1, 0, hidden), nullptr);
    }
    if (to.bias.defined() && is_joined) {
      store_rows(to.bias.view({-1, 1}), nullptr, both.narrow(1, hidden, 1), nullptr);
    }
  } else if (to.weight.defined()) {
    write_weight_gradient(exponentials, scratch, to.weight, earlier);
  }
  if (to.bias.defined() && !is_joined) {
    write_bias_gradient(exponentials, to.bias);
  }
}

void FactoredTile::add_to_sums(const at::Tensor& exponentials, const at::Tensor& scratch,
                               const HeadGradients& sums) const {
  multiply_by_inputs(exponentials, scratch, sums, {.adds = tile_.rows.start > 0});
}

void FactoredTile::round_sums(const HeadGradients& sums, const HeadGradients& to) const {
  // The plan keeps such sums only for a reduced loss, whose upstream gradient is one number.
  const auto* upstream = rows_.saved.upstream.loss.as<float>();
  const auto round = [&](const at::Tensor& gradient, const at::Tensor& own_sums,
                         const at::Tensor& each) {
    if (!each.defined()) {
      store_rows(gradient, nullptr, own_sums, upstream);
      return;
    }
    Call call(gradient.device());
    const losses::SmoothedGradient step{call.read_rows(own_sums), upstream, call.read_floats(each),
                                        smoothing_weights(), Call::write_rows(gradient)};
    call.run_on_gpu([&](const auto& context) { losses::smooth_weight_gradient(context, step); });
  };
  const Smoothing smoothing = find_smoothing(to.wanted());
  const int64_t hidden = pass_.walk.sizes().hidden;
  if (to.weight.defined()) {
    round(to.weight, sums.weight.narrow(1, 0, hidden), smoothing.weight);
  }
  if (to.bias.defined()) {
    round(to.bias.view({-1, 1}),
          sums.bias.defined() ? sums.bias.view({-1, 1}) : sums.weight.narrow(1, hidden, 1),
          smoothing.bias);
  }
}

void FactoredTile::multiply_by_weights(const at::Tensor& exponentials, const at::Tensor& weights,
                                       const at::Tensor& products) const {
  // The few odd classes go first, so that only their part is rounded twice.
  const std::vector<Range> parts = product_parts(tile_.classes, at::kBFloat16);
  for (auto part = parts.rbegin(); part != parts.rend(); ++part) {
    multiply(products, exponentials.narrow(1, part->start, part->size),
             weights.narrow(0, part->start, part->size),
             {.adds = part != parts.rbegin(), .max_scratch_bytes = pass_.max_scratch_bytes()});
  }
}

void FactoredTile::finish_input(const at::Tensor& products, const at::Tensor& addend,
                                const at::Tensor& gradient) const {
  const bool is_scattered = pass_.rows.is_packed() && !gradient.is_same(products);
  const at::Tensor destination = is_scattered || gradient.is_same(products)
                                     ? gradient
                                     : gradient.narrow(0, tile_.rows.start, tile_.rows.size);
  const int64_t* positions = is_scattered ? pass_.rows.positions() + tile_.rows.start : nullptr;
  const at::Tensor weight = pass_.head.layer.weight.narrow(0, 0, tile_.classes.size);
  if (labels_.labels.may_smooth() && !weight_sums_.defined()) {
    weight_sums_ =
        sum_of_rows(weight, {.rows = tile_.classes.size, .weights = smoothing_weights()});
  }
  Call call(products.device());
  const losses::InputGradient step{
      call.read_rows(products),
      call.read_strided<2>(weight),
      weight_sums_.defined() ? call.read_floats(weight_sums_) : nullptr,
      addend.defined() ? call.read_floats(addend) : nullptr,
      Call::write_rows(destination),
      positions};
  call.run_on_gpu(
      [&](const auto& context) { losses::finish_input_gradient(context, rows_, step); });
}

}  // namespace onepass::ops
