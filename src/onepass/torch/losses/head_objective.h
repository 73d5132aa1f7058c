// What a head's logits are for, such as cross-entropy. The passes decide which tiles to visit and
// what to keep, and leave to an objective what is done with each tile. It answers by giving the
// LogitProduct an epilogue. One that needs other logits too, such as a teacher's, brings its own
// product for them.
//
// The logits' gradient is stored divided by a *unit*, so that in float16 small probabilities do not
// round to zero. The layer's gradients are multiplied by it as they are rounded.
#pragma once

#include <ATen/core/Tensor.h>

#include "onepass/torch/losses/head_logits.h"
#include "onepass/torch/losses/head_plan.h"
#include "onepass/torch/ownership.h"

namespace onepass::ops {

class ForwardObjective {
 public:
  virtual ~ForwardObjective() = default;

  // Takes in one tile, and leaves its logits in `logits`, which is undefined for a fused product. A
  // row's first tile starts at class 0.
  virtual void summarize(LogitProduct& product, Tile tile, const at::Tensor& logits) const = 0;

  // For the strategies that find the gradient in forward, for an upstream gradient of 1. The unit
  // is chosen first, and each tile has every class.
  virtual void choose_unit(Call& call) const = 0;
  virtual void summarize_with_gradient(LogitProduct& product, Tile tile,
                                       const at::Tensor& gradient) const = 0;
};

class BackwardObjective {
 public:
  virtual ~BackwardObjective() = default;

  // Comes first. Returns what to multiply the layer's gradients by, as an address on the device.
  // Where forward found the gradient, that includes the upstream one.
  virtual const float* choose_scale(Call& call, Strategy strategy) = 0;

  // For kKeepLogits, before any tile, if the input's gradient is wanted. It may return null.
  virtual GradientSum::Correction plan_correction(const LinearLayer& layer,
                                                  const HeadRows& rows) = 0;

  // For kKeepLogits. `kept` is the tile's logits, which must not change, or undefined if they have
  // to be found again. A second sweep visits the same logits again.
  virtual void differentiate(LogitProduct& product, Tile tile, const at::Tensor& kept,
                             const at::Tensor& gradient, bool is_first_sweep) const = 0;
};

}  // namespace onepass::ops
