#include "onepass/torch/losses/head_walk.h"

#include <ATen/ops/sum.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "onepass/torch/ownership.h"

namespace onepass::ops {

TileWalk::TileWalk(const LinearLayer& layer, const HeadRows& rows, int64_t max_scratch_bytes)
    : layer_(layer.for_products()),
      rows_(rows),
      sizes_{
          rows.count(),
          layer.weight.size(1),
          layer.weight.size(0),
          static_cast<int64_t>(at::elementSize(layer.precision)),
          !is_readable(layer.weight, layer.precision, layer.is_fused),
          rows.is_packed() || !is_readable(as_matrix(layer.input), layer.precision, layer.is_fused),
          layer.is_fused},
      max_scratch_bytes_(max_scratch_bytes) {}

std::vector<Tile> TileWalk::tiles(const Sweep& sweep, int64_t boundary) const {
  const std::vector<Range> rows = split(whole().rows, sweep.tile_rows);
  std::vector<Tile> tiles;
  for (const Range side : {Range{0, boundary}, Range{boundary, sizes_.classes - boundary}}) {
    // A run's sum must be finished before the next one's begins in the same buffer.
    for (const Range run : sweep.are_classes_outer&& sweep.wanted.any()
                               ? product_parts(side, layer_.precision)
                               : std::vector{side}) {
      for (const Range classes : split(run, sweep.tile_classes)) {
        for (const Range some_rows : rows) {
          tiles.push_back({some_rows, classes});
        }
      }
    }
  }
  if (!sweep.are_classes_outer) {
    std::ranges::sort(tiles, {},
                      [](Tile tile) { return std::pair(tile.rows.start, tile.classes.start); });
  }
  return tiles;
}

void TileWalk::multiply_out(const Sweep& sweep, int64_t boundary, const GradientDestination& to,
                            const GradientOf& gradient_of) const {
  LogitProduct operands = product();
  std::optional<GradientSum> of_input;
  std::optional<GradientSum> of_weight;
  at::Tensor of_bias;
  std::optional<Operand> scaled_inputs;
  const float* row_scales = nullptr;
  if (to.row_scales.defined()) {
    row_scales = to.row_scales.const_data_ptr<float>();
    scaled_inputs = LogitProduct::input_of(layer_, rows_, row_scales);
  }
  if (sweep.wanted.input) {
    of_input.emplace(
        to.gradients.input,
        GradientSum::Options{to.positions, to.scale, sweep.are_classes_outer, sizes_.rows,
                             max_scratch_bytes_, to.correct_input, row_scales});
  }
  if (sweep.wanted.weight) {
    of_weight.emplace(to.gradients.weight,
                      GradientSum::Options{nullptr, to.scale, !sweep.are_classes_outer,
                                           sizes_.classes, max_scratch_bytes_});
  }
  if (sweep.wanted.bias) {
    of_bias = Call(layer_.input.device()).result({1, sizes_.classes}, at::kFloat).tensor().zero_();
  }
  for (const Tile tile : tiles(sweep, boundary)) {
    const at::Tensor gradient = gradient_of(operands, tile);
    for (const Range part : product_parts(tile.classes, layer_.precision)) {
      const int64_t offset = part.start - tile.classes.start;
      const at::Tensor columns = gradient.narrow(1, offset, part.size);
      if (of_input.has_value()) {
        of_input->add(tile.rows, columns,
                      operands.weights(tile.classes).narrow(0, offset, part.size), part.start == 0,
                      part.end() == sizes_.classes);
      }
      if (of_weight.has_value()) {
        of_weight->add(
            part, columns.t(),
            scaled_inputs.has_value() ? scaled_inputs->rows(tile.rows) : operands.inputs(tile.rows),
            tile.rows.start == 0, tile.rows.end() == sizes_.rows);
      }
      if (of_bias.defined() && row_scales != nullptr) {
        const at::Tensor scales = to.row_scales.narrow(0, tile.rows.start, tile.rows.size);
        multiply(of_bias.narrow(1, part.start, part.size),
                 scales.to(layer_.precision).view({1, -1}), columns,
                 {.adds = true, .max_scratch_bytes = max_scratch_bytes_});
      }
    }
    if (of_bias.defined() && row_scales == nullptr) {
      of_bias.narrow(1, tile.classes.start, tile.classes.size)
          .add_(at::sum(gradient, 0, true, at::kFloat));
    }
  }
  if (of_bias.defined()) {
    store_rows(to.gradients.bias, nullptr, of_bias, to.scale);
  }
}

}  // namespace onepass::ops
