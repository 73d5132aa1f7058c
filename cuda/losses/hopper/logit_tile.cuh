// What the head's epilogues share: the columns of a tile, and the steps from sums to levels.
//
// Most boxes are *usual*: they hold no target and no edge, and their classes count alike. An
// epilogue takes those in one run of instructions with no branch, since a lone warp is slow at
// anything else.
#pragma once

#include <algorithm>

#include "hopper/bias.cuh"
#include "hopper/product.cuh"
#include "onepass/losses/fused_head.h"
#include "onepass/losses/logit_math.h"

namespace onepass::losses {

namespace hopper = cuda::hopper;

inline constexpr int kRowThreads = 128;

// What the loss's numbers come to. They may live on the device, so the kernel before a product
// works these out.
struct alignas(16) Transforms {
  LogitTransform<true> capped;
  LogitTransform<false> plain;
  float rate;
  float inverse_cap;  // 0 if there is none

  __device__ explicit Transforms(const LossNumbers& numbers)
      : capped(numbers),
        plain(numbers),
        rate(rate_of(numbers)),
        inverse_cap(numbers.softcap > 0 ? 1 / numbers.softcap : 0) {}
};

struct Columns : hopper::BiasedColumns {
  const float* weights;  // null if all count alike
  Transforms* transforms;
  bool is_capped, may_smooth, is_detailed;

  Columns(const CudaContext& context, const HeadTile& tile)
      : BiasedColumns(tile.classes(), tile.bias),
        weights(tile.labels.reads_all_weights() ? tile.labels.class_weights + tile.first_class
                                                : nullptr),
        transforms(context.scratch.array<Transforms>(1)),
        is_capped(tile.labels.options.softcap > 0),
        may_smooth(tile.labels.may_smooth()),
        is_detailed(tile.labels.options.is_detailed) {}

  // It is 0 past the last column.
  [[nodiscard]] __device__ float weight(int column) const {
    const float own = weights != nullptr ? __ldg(weights + min(column, count - 1)) : 1;
    return column < count ? own : 0;
  }

  // The sum over its columns. All lanes must call it.
  [[nodiscard]] __device__ float weight_of_tile(hopper::Place place) const {
    float own = 0;
#pragma unroll
    for (int offset = 0; offset < hopper::kTileColumns; offset += cuda::kWarpSize) {
      own += weight(place.column + offset + hopper::fresh_lane());
    }
    return cuda::reduce_lanes(own, cuda::kWarpSize);
  }

  [[nodiscard]] __device__ bool is_in_box(int target, int box_column) const {
    return static_cast<unsigned>(target - box_column) < cuda::kBoxColumns && target < count;
  }

  // `kFlips` is whether the scale could be 0 or negative.
  template <bool kCapped, bool kFlips>
  __device__ __forceinline__ void to_levels(hopper::Box& values) const {
    const auto apply = [&](const auto transform) {
      hopper::for_each_value(values,
                             [&](float& value, int, int) { value = transform.level_alone(value); });
    };
    if constexpr (kCapped) {
      apply(transforms->capped);
    } else if constexpr (kFlips) {
      apply(transforms->plain);
    }
  }

  // A bit for each of the warp's boxes that is not usual, in order. All lanes must call it.
  [[nodiscard]] __device__ unsigned unusual_boxes(hopper::Place place, int owned_target,
                                                  bool is_owned_unusual) const {
    constexpr unsigned kAll = (1U << 2 * hopper::kTileBoxes) - 1;
    const auto offset = static_cast<unsigned>(owned_target - place.column);
    const unsigned first_of_half = hopper::owns_row_of(0) ? 1 : 1 << hopper::kTileBoxes;
    const bool is_inside = place.column + hopper::kTileColumns <= count;
    const bool is_flipped = !is_capped && !transforms->plain.is_identity();
    unsigned own = offset < hopper::kTileColumns ? first_of_half << offset / cuda::kBoxColumns : 0;
    own = is_owned_unusual || !is_inside || is_flipped || weights != nullptr ? kAll : own;
    return __reduce_or_sync(cuda::kWholeWarp, own);
  }
};

// Where a row's target is among the tile's classes: -1 if before them, and their count if after.
__device__ inline int locate_target(const HeadTile& tile, int64_t row) {
  const int64_t first = tile.first_class;
  const int64_t target = tile.labels.target(tile.tokens[row]);
  return static_cast<int>(std::clamp(target, first - 1, first + tile.classes()) - first);
}

}  // namespace onepass::losses
