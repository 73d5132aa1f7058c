// The products that turn a tile's stored exponentials into the layer's gradients.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "onepass/losses/factored_rows.h"
#include "onepass/torch/losses/head_cross_entropy.h"
#include "onepass/torch/losses/head_passes.h"

namespace onepass::ops {

// Some rows, and the head's first classes.
class FactoredTile {
 public:
  // `origins` is for all of the pass's rows.
  FactoredTile(const HeadPass& pass, const HeadLabels& labels, Tile tile, const at::Tensor& origins,
               const losses::GradientInputs& saved, at::Tensor weight_sums = {});

  // Stores the exponentials and their origins, and summarizes the tile.
  void exponentiate(LogitProduct& product, const at::Tensor& exponentials, bool is_first,
                    losses::RowSummary* summaries) const;
  // Once the rows' summaries are complete.
  void seal(const at::Tensor& exponentials) const;

  // Writes `to.weight` and `to.bias`, which have only the tile's classes. `scratch` is bfloat16
  // room for the tile's rows of the input, or undefined. `earlier` is the weight's gradient from
  // other rows, for an upstream gradient of 1.
  void write_head_gradients(const at::Tensor& exponentials, const at::Tensor& scratch,
                            const HeadGradients& to, const at::Tensor& earlier = {}) const;

  // The weight's alone. With kBiasColumns more, `gradient` gets the bias's too.
  void write_weight_gradient(const at::Tensor& exponentials, const at::Tensor& scratch,
                             const at::Tensor& gradient, const at::Tensor& earlier = {}) const;

  // The same in two steps: float32 sums over chunks, and then their rounding, by a tile of all
  // rows.
  void add_to_sums(const at::Tensor& exponentials, const at::Tensor& scratch,
                   const HeadGradients& sums) const;
  void round_sums(const HeadGradients& sums, const HeadGradients& to) const;

  // The input's gradient comes in two steps, and only the second needs the upstream gradient.
  void multiply_by_weights(const at::Tensor& exponentials, const at::Tensor& weights,
                           const at::Tensor& products) const;
  // `gradient` is the whole input's, or else `products`. `addend` may be undefined.
  void finish_input(const at::Tensor& products, const at::Tensor& addend,
                    const at::Tensor& gradient) const;

  // Other rows of the same classes, which share the work that depends on those alone.
  [[nodiscard]] FactoredTile with_rows(Range rows, const at::Tensor& origins) const;

  [[nodiscard]] Range rows() const { return tile_.rows; }

 private:
  // What label smoothing adds to the gradients of a class of weight 1. Undefined if there is none.
  struct Smoothing {
    at::Tensor weight, bias;
  };

  [[nodiscard]] bool joins_bias(const HeadGradients& to, const at::Tensor& earlier) const;
  void write_bias_gradient(const at::Tensor& exponentials, const at::Tensor& gradient) const;
  [[nodiscard]] Smoothing find_smoothing(Wanted wanted) const;
  // Both are null or undefined if all classes count alike.
  [[nodiscard]] const float* smoothing_weights() const;
  [[nodiscard]] at::Tensor smoothing_weight_tensor() const;
  // `options` is for the weight's product.
  void multiply_by_inputs(const at::Tensor& exponentials, const at::Tensor& scratch,
                          const HeadGradients& to, ProductOptions options) const;

  const HeadPass& pass_;
  const HeadLabels& labels_;
  Tile tile_;
  at::Tensor origins_;
  Call call_;
  losses::FactoredRows rows_;
  mutable at::Tensor weight_sums_;  // for smoothing, once they have been needed
};

}  // namespace onepass::ops
