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

  __device__ __forceinline__ void convert(hopper::Box& values, hopper::Place place, int box) const {
    add_bias(values, box);
    to_levels(values, place.column + box * cuda::kBoxColumns);
  }

  // It leaves -inf past the last class.
  __device__ __forceinline__ void to_levels(hopper::Box& values, int box_column) const {
    const auto apply = [&] {
      hopper::for_each_value(values, [&](float& value, int, int) { value = levels(value); });
    };
    // NOLINTNEXTLINE(bugprone-branch-clone): each is compiled for its own case
    if (levels.is_capped()) {
      apply();
    } else if (!levels.is_identity()) {
      apply();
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
