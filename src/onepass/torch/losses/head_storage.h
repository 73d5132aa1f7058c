// What a head's forward keeps for its backward. It is all in one tensor of bytes, whose size the
// plan can give torch.compile without knowing the strategy.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "onepass/losses/fused_head.h"
#include "onepass/torch/losses/head_plan.h"
#include "onepass/torch/losses/head_products.h"
#include "onepass/torch/ownership.h"

namespace onepass::ops {

struct KeptExponentials {
  at::Tensor values, origins;
};

struct KeptProducts {
  // The input's is E * weight, in bfloat16. The weight's may have the bias's in it: see
  // kBiasColumns.
  HeadGradients sums;
  at::Tensor origins;
};

struct KeptHalves {
  at::Tensor exponentials;         // of the later rows
  at::Tensor products, of_weight;  // of the earlier ones, in bfloat16
  at::Tensor origins;
};

// Hands out the bytes in order, so that both passes find the same pieces.
class KeptStorage {
 public:
  // Forward must write every byte, since an operator's result may not depend on what its memory
  // held before.
  enum class Padding : uint8_t { kCleared, kAsItIs };

  KeptStorage(at::Tensor bytes, const HeadSizes<int64_t>& sizes, at::ScalarType precision)
      : bytes_(std::move(bytes)), sizes_(sizes), precision_(precision) {}

  // For kKeepLogits: those of the first classes, as many as fit. A fused head has none.
  at::Tensor take_logits(Padding padding) {
    return sizes_.is_fused ? at::Tensor()
                           : take_classes(kept_classes(sizes_, bytes_.numel()), padding);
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

  // For kKeepExponentials: likewise those of the first classes.
  KeptExponentials take_exponentials(Padding padding) {
    const int64_t classes =
        kept_classes(sizes_, std::max<int64_t>(bytes_.numel() - sizes_.rows * kOriginBytes, 0));
    return {take_classes(classes, padding), classes > 0 ? take_origins() : at::Tensor()};
  }

  // For kKeepProducts. The matrices come first, where they are aligned.
  KeptProducts take_products(Wanted planned, Padding padding) {
    const at::Tensor products =
        planned.input ? take_input_products(sizes_.rows, padding) : at::Tensor();
    const bool is_joined = planned.weight && planned.bias && sums_join_bias(sizes_.hidden) != 0;
    const HeadGradients sums =
        is_joined
            ? HeadGradients{{}, take(sizes_.classes, sizes_.hidden + kBiasColumns, at::kFloat), {}}
            : take_sums({false, planned.weight, planned.bias});
    return {{products, sums.weight, sums.bias}, take_origins()};
  }

  // For kKeepHalves.
  KeptHalves take_halves(Wanted planned, Padding padding) {
    const int64_t later = std::min(later_half(sizes_.rows), sizes_.rows);
    return {take(later, sizes_.classes, padded_classes(sizes_.classes), precision_, padding),
            planned.input ? take_input_products(sizes_.rows - later, padding) : at::Tensor(),
            take(sizes_.classes, sizes_.hidden + (planned.bias ? kBiasColumns : 0), precision_),
            take_origins()};
  }

  void clear_the_rest() const { bytes_.slice(0, used_).zero_(); }

 private:
  at::Tensor take(int64_t rows, int64_t columns, at::ScalarType dtype) {
    return take(rows, columns, columns, dtype, Padding::kAsItIs);
  }

  at::Tensor take(int64_t rows, int64_t columns, int64_t stride, at::ScalarType dtype,
                  Padding padding) {
    const int64_t start =
        std::exchange(used_, used_ + rows * stride * static_cast<int64_t>(at::elementSize(dtype)));
    if (padding == Padding::kCleared && stride > columns) {
      matrix_in(bytes_, start, dtype, rows, stride, stride).slice(1, columns).zero_();
    }
    return matrix_in(bytes_, start, dtype, rows, columns, stride);
  }

  at::Tensor take_input_products(int64_t rows, Padding padding) {
    return take(rows, sizes_.hidden, ceil_div(sizes_.hidden, 8) * 8, precision_, padding);
  }

  at::Tensor take_classes(int64_t classes, Padding padding) {
    return take(sizes_.rows, classes, padded_classes(classes), precision_, padding);
  }

  at::Tensor take_origins() {
    static_assert(sizeof(losses::RowOrigin) == kOriginBytes);
    return take(sizes_.rows, kOriginBytes / sizeof(float), at::kFloat);
  }

  at::Tensor bytes_;
  HeadSizes<int64_t> sizes_;
  at::ScalarType precision_;
  int64_t used_ = 0;
};

}  // namespace onepass::ops
