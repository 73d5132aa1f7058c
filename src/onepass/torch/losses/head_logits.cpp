#include "onepass/torch/losses/head_logits.h"

namespace onepass::ops {

LinearLayer LinearLayer::for_products() const {
  const bool is_ready =
      !bias.defined() ||
      (bias.scalar_type() == precision && bias.is_contiguous() && memory_of(bias).begin % 256 == 0);
  return {input, weight, is_ready ? bias : bias.to(precision).clone(at::MemoryFormat::Contiguous),
          precision, is_fused};
}

LinearLayer LinearLayer::from_class(int64_t first) const {
  return {input, weight.slice(0, first), bias.defined() ? bias.slice(0, first) : bias, precision,
          is_fused};
}

std::vector<Range> product_parts(Range classes, at::ScalarType precision) {
  const int64_t odd = at::elementSize(precision) == 2 ? classes.size % 8 : 0;
  if (odd == 0 || odd == classes.size) {
    return {classes};
  }
  return {{classes.start, classes.size - odd}, {classes.end() - odd, odd}};
}

Operand LogitProduct::input_of(const LinearLayer& layer, const HeadRows& rows,
                               const float* row_scales) {
  const bool is_gathered = rows.is_packed() || as_matrix(layer.input).dim() != 2;
  return {layer.input, is_gathered ? rows.positions() : nullptr, layer.precision, layer.is_fused,
          row_scales};
}

LogitProduct::LogitProduct(const LinearLayer& layer, const HeadRows& rows,
                           int64_t max_scratch_bytes)
    : input_(input_of(layer, rows)),
      weight_(layer.weight, nullptr, layer.precision, layer.is_fused),
      bias_(layer.bias),
      device_(layer.input.device()),
      precision_(layer.precision),
      is_fused_(layer.is_fused),
      tokens_(rows.tokens()),
      max_scratch_bytes_(max_scratch_bytes) {}

losses::HeadOperands LogitProduct::operands(Call& call, Tile tile) {
  const auto* bias = bias_.defined() ? call.read_flat(bias_).as<std::byte>() : nullptr;
  return {call.read_strided<2>(inputs(tile.rows)), call.read_strided<2>(weights(tile.classes)),
          bias != nullptr ? bias + tile.classes.start * bias_.element_size() : nullptr};
}

void LogitProduct::store(Tile tile, const at::Tensor& logits) {
  const at::Tensor left = inputs(tile.rows);
  const at::Tensor right = weights(tile.classes);
  for (const Range part : product_parts(tile.classes, precision_)) {
    const int64_t offset = part.start - tile.classes.start;
    multiply(
        logits.narrow(1, offset, part.size), left, right.narrow(0, offset, part.size).t(),
        {.bias = bias_.defined() ? bias_.narrow(0, part.start, part.size).to(logits.scalar_type())
                                 : at::Tensor(),
         .max_scratch_bytes = max_scratch_bytes_});
  }
}

}  // namespace onepass::ops
