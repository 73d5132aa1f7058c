// A product's columns, and the bias that an epilogue adds to each.
#pragma once

#include "hopper/tile.cuh"

namespace onepass::cuda::hopper {

struct BiasedColumns {
  int count;
  const BFloat16* bias;  // or null

  BiasedColumns(int64_t columns, const void* bias)
      : count(narrow(columns)), bias(static_cast<const BFloat16*>(bias)) {}

  [[nodiscard]] __device__ bool is_whole(int box_column) const {
    return box_column + kBoxColumns <= count;
  }

  // Before a tile's product, so that its epilogue does not wait for the bias.
  __device__ void prefetch(Place place) const {
    constexpr int kLineValues = 16;
    if (bias != nullptr) {
      const int column = place.column + min(fresh_lane() * kLineValues, kTileColumns - 1);
      asm volatile("prefetch.global.L1 [%0];" ::"l"(bias + min(column, count - 1)));
    }
  }

  __device__ __forceinline__ void add_bias(Box& values, int box_column) const {
    if (bias == nullptr) {
      return;
    }
    const int first = box_column + column_of_thread();
    if (is_whole(box_column)) {
      using Two = Pack<BFloat16, 2>;
      const auto* pairs = reinterpret_cast<const uint32_t*>(bias + first);
      for_each_value(values, [&](float& value, int, int offset) {
        value += Two{{__ldg(pairs + offset / 2)}}.to_floats()[offset % 2];
      });
    } else {
      for_each_value(values, [&](float& value, int, int offset) {
        value += to_float(bias[min(first + offset, count - 1)]);
      });
    }
  }
};

}  // namespace onepass::cuda::hopper
