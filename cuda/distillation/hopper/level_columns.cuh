// From a box of a model's product to its levels.
#pragma once

#include "hopper/bias.cuh"
#include "hopper/product.cuh"
#include "onepass/distillation/fused_products.h"

namespace onepass::losses {

namespace hopper = cuda::hopper;

struct LevelColumns : hopper::BiasedColumns {
  Levels levels;

  LevelColumns(const HeadOperands& operands, const Levels& levels)
      : BiasedColumns(operands.classes(), operands.bias), levels(levels) {}

  // It leaves -inf past the last class.
  __device__ __forceinline__ void convert(hopper::Box& values, int box_column) const {
    add_bias(values, box_column);
    if (levels.is_capped()) {
      hopper::for_each_value(values, [&](float& value, int, int) { value = levels.capped(value); });
    } else if (!levels.is_identity()) {
      hopper::for_each_value(values, [&](float& value, int, int) { value *= levels.sign(); });
    }
    if (!is_whole(box_column)) {
      const int left = count - box_column - hopper::column_of_thread();
      hopper::for_each_value(values, [&](float& value, int, int offset) {
        value = offset < left ? value : -kInfinity;
      });
    }
  }
};

}  // namespace onepass::losses
