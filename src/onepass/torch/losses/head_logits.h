// A product with an epilogue: the one step that makes a tile of logits and uses them.
//
// An *epilogue* is what happens to the logits next. It is a small struct, called with a context and
// the TileLogits: the logits are stored, and the epilogue's kernel reads them back. A *fused* head
// stores none. Its kernels make their own product, so they are given the operands.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "onepass/losses/fused_head.h"
#include "onepass/torch/losses/head_plan.h"
#include "onepass/torch/losses/head_products.h"
#include "onepass/torch/losses/head_rows.h"
#include "onepass/torch/ownership.h"

namespace onepass::ops {

// Its logits are input * weight^T + bias.
struct LinearLayer {
  at::Tensor input, weight, bias;  // the bias may be undefined
  at::ScalarType precision;        // of the products' operands, and of the logits
  bool is_fused;

  // With a bias that a product can read, copied if need be: aligned, and in that precision.
  [[nodiscard]] LinearLayer for_products() const;
  [[nodiscard]] LinearLayer from_class(int64_t first) const;
};

struct Tile {
  Range rows, classes;
};

struct TileLogits {
  Tile tile;
  RowsView<const void> values;
  const int64_t* tokens;  // of each of the tile's rows
};

// cuBLAS is eight times slower on a width that is no multiple of 16 bytes, whatever the stride. So
// the last few classes of an odd vocabulary get products of their own.
std::vector<Range> product_parts(Range classes, at::ScalarType precision);

// It holds any copies of the operands that the products need, so one serves a sweep.
class LogitProduct {
 public:
  // `layer` comes from for_products.
  LogitProduct(const LinearLayer& layer, const HeadRows& rows, int64_t max_scratch_bytes);

  // `logits` is where the tile's logits may be stored.
  template <typename Epilogue>
  void run(Tile tile, const at::Tensor& logits, const Epilogue& epilogue) {
    store(tile, logits);
    run_on_stored(tile, logits, epilogue);
  }

  // The epilogue alone. A Call of its own frees each kernel's scratch before the next.
  template <typename Epilogue>
  void run_on_stored(Tile tile, const at::Tensor& logits, const Epilogue& epilogue) const {
    Call call(logits.device());
    const TileLogits stored{tile, call.read_rows(logits), tokens_ + tile.rows.start};
    call.run([&](const auto& context) { epilogue(context, stored); });
  }

  // Calls `kernel(context, HeadTile)` on the GPU. The layer's first class is `first_class`.
  template <typename Kernel>
  void run_on_operands(Tile tile, const losses::Labels& labels, int64_t first_class,
                       const Kernel& kernel) {
    Call call(device_);
    const losses::HeadTile whole{operands(call, tile), labels, tokens_ + tile.rows.start,
                                 first_class + tile.classes.start};
    call.run_on_gpu([&](const auto& context) { kernel(context, whole); });
  }

  losses::HeadOperands operands(Call& call, Tile tile);

  [[nodiscard]] bool is_fused() const { return is_fused_; }
  [[nodiscard]] int64_t max_scratch_bytes() const { return max_scratch_bytes_; }

  // The product alone. `logits` has the layer's precision, or is float32.
  void store(Tile tile, const at::Tensor& logits);

  // The input's rows, each times its scale.
  static Operand input_of(const LinearLayer& layer, const HeadRows& rows,
                          const float* row_scales = nullptr);

  // The operands, which the gradients' products share.
  at::Tensor inputs(Range rows) { return input_.rows(rows); }
  at::Tensor weights(Range classes) { return weight_.rows(classes); }

 private:
  Operand input_, weight_;
  at::Tensor bias_;
  at::Device device_;
  at::ScalarType precision_;
  bool is_fused_;
  const int64_t* tokens_;
  int64_t max_scratch_bytes_;
};

}  // namespace onepass::ops
