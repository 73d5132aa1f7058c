// The walk over a head's tiles, and the products that turn the logits' gradient into the layer's.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "onepass/torch/losses/head_logits.h"
#include "onepass/torch/losses/head_plan.h"
#include "onepass/torch/losses/head_products.h"
#include "onepass/torch/losses/head_rows.h"

namespace onepass::ops {

// Where gradients go, and what they are multiplied by on the way.
struct GradientDestination {
  HeadGradients gradients;
  const int64_t* positions = nullptr;  // of the rows in the input's gradient
  const float* scale = nullptr;
  GradientSum::Correction correct_input = nullptr;
  // Unless undefined, a float32 factor on each row of the logits' gradient. It goes on the small
  // matrices, which spares a pass over that gradient. It needs `scale`, and no correction.
  at::Tensor row_scales = {};  // NOLINT(readability-redundant-member-init): or GCC warns
};

// Room for one tile at a time.
class TileBuffer {
 public:
  explicit TileBuffer(const LinearLayer& layer) : buffer_(layer.input.device(), layer.precision) {}

  at::Tensor for_tile(Tile tile) {
    return buffer_.matrix(tile.rows.size, tile.classes.size, padded_classes(tile.classes.size));
  }

 private:
  MatrixBuffer buffer_;
};

class TileWalk {
 public:
  // Returns the gradient of a tile's logits.
  using GradientOf = std::function<at::Tensor(LogitProduct&, Tile)>;

  TileWalk(const LinearLayer& layer, const HeadRows& rows, int64_t max_scratch_bytes);

  [[nodiscard]] const HeadSizes<int64_t>& sizes() const { return sizes_; }
  [[nodiscard]] const LinearLayer& layer() const { return layer_; }
  [[nodiscard]] Tile whole() const { return {{0, sizes_.rows}, {0, sizes_.classes}}; }
  [[nodiscard]] LogitProduct product() const { return product(max_scratch_bytes_); }
  [[nodiscard]] LogitProduct product(int64_t max_scratch_bytes) const {
    return {layer_, rows_, max_scratch_bytes};
  }

  // In the sweep's order. No tile straddles `boundary`, a class.
  [[nodiscard]] std::vector<Tile> tiles(const Sweep& sweep, int64_t boundary) const;

  // Visits those tiles, and sums the sweep's wanted gradients over them.
  void multiply_out(const Sweep& sweep, int64_t boundary, const GradientDestination& to,
                    const GradientOf& gradient_of) const;

 private:
  LinearLayer layer_;
  const HeadRows& rows_;
  HeadSizes<int64_t> sizes_;
  int64_t max_scratch_bytes_;
};

}  // namespace onepass::ops
