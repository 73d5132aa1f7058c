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
  __device__ __forceinline__ void fetch_bias(Place place) const {
    if (bias == nullptr) {
      return;
    }
    settle();
    const int lane = fresh_lane();
#pragma unroll
    for (int box = 0; box < kTileBoxes; ++box) {
      const int column = place.column + box * kBoxColumns + 2 * lane;
      uint32_t& pair = held_bias(box, lane).words[lane / kQuad];
      if (column + 1 < count) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&pair)),
                     "l"(bias + column)
                     : "memory");
      } else {
        pair = column < count ? std::bit_cast<uint16_t>(bias[column]) : 0;
      }
    }
  }

  // A half's boxes must come in order.
  __device__ __forceinline__ void add_bias(Box& values, int box) const {
    if (bias == nullptr) {
      return;
    }
    if (box == 0) {
      settle();
    }
    const Floats<kBoxValues / 2> own = Held(held_bias(box, fresh_lane())).to_floats();
    for_each_value(values,
                   [&](float& value, int, int offset) { value += own[offset / 4 + offset % 2]; });
  }

 private:
  using Held = Pack<BFloat16, kBoxValues / 2>;

  // That of a lane's columns in a box. Each multiplying warp has its own.
  __device__ static Held& held_bias(int box, int lane) {
    __shared__ std::array<std::array<std::array<Held, kQuad>, kTileBoxes>, 8> held;
    return held[fresh_warp() % 8][box][lane % kQuad];
  }

  // Until the warp's fetches and reads are done.
  __device__ static void settle() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
  }
};

}  // namespace onepass::cuda::hopper
