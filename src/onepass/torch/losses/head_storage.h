// What a head's forward keeps for its backward. It is all in one tensor of bytes, whose size the
// plan can give torch.compile without knowing the strategy.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>

#include "onepass/torch/losses/head_plan.h"
#include "onepass/torch/losses/head_products.h"

namespace onepass::ops {

// Hands out the bytes in order, so that both passes find the same pieces.
class KeptStorage {
 public:
  // Forward must write every byte, since an operator's result may not depend on what its memory
  // held before.
  enum class Padding : uint8_t { kCleared, kAsItIs };

  KeptStorage(at::Tensor bytes, const HeadSizes<int64_t>& sizes, at::ScalarType precision)
      : bytes_(std::move(bytes)), sizes_(sizes), precision_(precision) {}

  // For kKeepLogits: those of the first classes, as many as fit.
  at::Tensor take_logits(Padding padding) {
    return take_classes(kept_classes(sizes_, bytes_.numel()), padding);
  }

  // For kKeepLogitGradient.
  at::Tensor take_logit_gradient(Padding padding) { return take_classes(sizes_.classes, padding); }

  // For kKeepSums.
  HeadGradients take_sums(Wanted planned) {
    const auto take_if = [&](bool is_planned, int64_t rows, int64_t columns) {
      return is_planned ? take(rows, columns, at::kFloat) : at::Tensor();
    };
    return {take_if(planned.input, sizes_.rows, sizes_.hidden),
            take_if(planned.weight, sizes_.classes, sizes_.hidden),
            take_if(planned.bias, 1, sizes_.classes)};
  }

  void clear_the_rest() const { bytes_.slice(0, used_).zero_(); }

 private:
  at::Tensor take(int64_t rows, int64_t columns, at::ScalarType dtype) {
    const int64_t size = rows * columns * static_cast<int64_t>(at::elementSize(dtype));
    used_ += size;
    return bytes_.narrow(0, used_ - size, size).view(dtype).view({rows, columns});
  }

  at::Tensor take_classes(int64_t classes, Padding padding) {
    const at::Tensor padded = take(sizes_.rows, padded_classes(classes), precision_);
    if (padding == Padding::kCleared) {
      padded.slice(1, classes).zero_();
    }
    return padded.narrow(1, 0, classes);
  }

  at::Tensor bytes_;
  HeadSizes<int64_t> sizes_;
  at::ScalarType precision_;
  int64_t used_ = 0;
};

}  // namespace onepass::ops
