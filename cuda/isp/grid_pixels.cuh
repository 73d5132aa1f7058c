// How the grid's kernels find, read and write their pixels.
#pragma once

#include "launch.cuh"
#include "onepass/isp/grid_math.h"

namespace onepass::isp::grid {

using Images = StridedView<const void, 4>;

// The grid's gradient is summed over tiles of this many rows, and a warp wide.
inline constexpr int kTileRows = 32;

// Numbers the units of a batch of images, which are pixels, parts of rows or tiles.
struct Numbering {
  int64_t count;
  Divider across, down;

  Numbering(const Images& images, int64_t units_across, int64_t units_down)
      : count(images.sizes[0] * units_across * units_down),
        across(units_across),
        down(units_down) {}

  // The image, y and x.
  __device__ std::array<int64_t, 3> operator[](int64_t unit) const {
    const auto [line, x] = across.divide(unit);
    const auto [image, y] = down.divide(line);
    return {image, y, x};
  }
};

// Each lane's colour is for a pixel from `first` on, of which those before `end` are stored. They
// pass through the warp's `room`, so that each store fills whole sectors.
using WarpColors = std::array<float, size_t{3} * cuda::kWarpSize>;
__device__ inline void store_colors(const Color& color, WarpColors& room, int64_t first,
                                    int64_t end, Elements<void> result) {
#pragma unroll
  for (int channel = 0; channel < 3; ++channel) {
    room[3 * cuda::lane_index() + channel] = color[channel];
  }
  __syncwarp();
#pragma unroll
  for (int third = 0; third < 3; ++third) {
    const int offset = third * cuda::kWarpSize + cuda::lane_index();
    if (offset < 3 * (end - first)) {
      result.set(3 * first + offset, room[offset]);
    }
  }
  __syncwarp();
}

}  // namespace onepass::isp::grid
