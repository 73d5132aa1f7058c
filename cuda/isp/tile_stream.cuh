// Streams a block's share of an image through shared memory, loading each warp's next tile while
// it computes on the current one.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "isp/pixel_tile.cuh"
#include "launch.cuh"
#include "onepass/isp/apply.h"
#include "onepass/isp/image_constants.h"

namespace onepass::isp {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * cuda::kWarpSize;
inline constexpr int64_t kBlockPixels = int64_t{kWarps} * kTilePixels;

// How each image is dealt out to blocks. Block `part` starts at part * part_start, and moves on by
// `step` pixels until it has passed `reach` of them.
struct Split {
  Divider parts;
  int64_t part_start, step, reach;
  int64_t pixels, blocks;
  Divider width;
  SensorMapping to_sensor;
  // The width, and how far 32 pixels go.
  float row_length, warp_rows, warp_columns;

  // Many short-lived blocks, each on adjacent pixels.
  static Split in_runs(const ApplyInputs& inputs, int64_t tiles_per_warp) {
    const int64_t run = tiles_per_warp * kBlockPixels;
    return {inputs, ceil_div(inputs.pixels(), run), run, kBlockPixels, run};
  }

  // Blocks that stay resident and take turns along the image.
  static Split in_turns(const ApplyInputs& inputs, int64_t resident_blocks) {
    // One wave where the images fill it evenly enough; otherwise several, to shorten the last.
    const int64_t images = inputs.images();
    const int64_t wanted = images * 8 <= resident_blocks ? resident_blocks / images
                                                         : ceil_div(4 * resident_blocks, images);
    const int64_t parts = std::min(wanted, ceil_div(inputs.pixels(), kBlockPixels));
    return {inputs, parts, kBlockPixels, parts * kBlockPixels, inputs.pixels()};
  }

 private:
  Split(const ApplyInputs& inputs, int64_t parts, int64_t part_start, int64_t step, int64_t reach)
      : parts(parts),
        part_start(part_start),
        step(step),
        reach(reach),
        pixels(inputs.pixels()),
        blocks(inputs.images() * parts),
        width(inputs.width()),
        to_sensor(inputs),
        row_length(static_cast<float>(inputs.width())),
        warp_rows(static_cast<float>(width.divide(cuda::kWarpSize).quotient)),
        warp_columns(static_cast<float>(width.divide(cuda::kWarpSize).remainder)) {}
};

// The centres of every 32nd pixel, with one division for all of a lane's.
struct CentreWalk {
  std::array<float, 2> position;
  // Exact whenever it is small, so rows end in the right place even where x no longer is.
  float left_in_row;

  __device__ CentreWalk(const Split& split, int64_t pixel) {
    const auto [row, column] = split.width.divide(pixel);
    position = {static_cast<float>(column) + 0.5F, static_cast<float>(row) + 0.5F};
    left_in_row = static_cast<float>(split.width.divisor() - column);
  }

  __device__ void advance(const Split& split) {
    position = {position[0] + split.warp_columns, position[1] + split.warp_rows};
    left_in_row -= split.warp_columns;
    if (left_in_row <= 0) {
      position = {0.5F - left_in_row, position[1] + 1};
      left_in_row += split.row_length;
    }
  }
};

// Whether a TileStream may take kAllPacked, for these inputs and this contiguous output.
inline bool is_all_packed(const ApplyInputs& inputs, const ImageView& other, const void* out) {
  const bool outputs_align = reinterpret_cast<uintptr_t>(out) % cuda::kWidestAccess == 0 &&
                             (inputs.images() == 1 || inputs.pixels() % kLanePixels == 0);
  return inputs.channels() == 3 && outputs_align && is_packed(inputs.rgb, 3) &&
         is_packed(other, 3) &&
         (inputs.pixel_coords.data == nullptr || is_packed(inputs.pixel_coords, 2));
}

// `kImages` is 1 for the pixels alone and 2 with their upstream gradients.
template <typename T, int kImages, bool kAllPacked>
class TileStream {
  static constexpr int kStages = 2;
  using Tiles = std::array<PixelTile<T, 3>, kImages>;
  using CoordsTile = PixelTile<float, 2>;

 public:
  using Source = PixelSource<T, 3, kAllPacked>;

  struct Loaded {
    Tiles& tiles;
    CoordsTile& coords;
    bool has_coords;
    const Split& split;
    int64_t first;

    // Replaces each pixel with `compute(pixel, its upstream gradient, position)`.
    template <int kUnroll, typename Compute>
    __device__ void map(const Compute& compute) const {
      const auto replace = [&](int index, const std::array<float, 2>& at) {
        tiles.front().set(index, compute(tiles.front().get(index), tiles.back().get(index),
                                         split.to_sensor(at[0], at[1])));
      };
      if (has_coords) {
#pragma unroll kUnroll
        for (int step = 0; step < kLanePixels; ++step) {
          const int index = step * cuda::kWarpSize + cuda::lane_index();
          replace(index, coords.get(index));
        }
        return;
      }
      CentreWalk centre(split, first + cuda::lane_index());
#pragma unroll kUnroll
      for (int step = 0; step < kLanePixels; ++step, centre.advance(split)) {
        replace(step * cuda::kWarpSize + cuda::lane_index(), centre.position);
      }
    }

    // Zeroes all that was loaded of each pixel for which `is_dropped(its place in the image, pixel,
    // its upstream gradient, position)` holds. The position is 0 unless it was loaded too.
    template <typename IsDropped>
    __device__ void drop_if(const IsDropped& is_dropped) const {
#pragma unroll 1
      for (int index = cuda::lane_index(); index < kTilePixels; index += cuda::kWarpSize) {
        std::array<float, 2> position{};
        if (has_coords) {
          position = split.to_sensor(coords.pixel(index)[0], coords.pixel(index)[1]);
        }
        if (is_dropped(first + index, tiles.front().get(index), tiles.back().get(index),
                       position)) {
          tiles.front().set(index, {});
          tiles.back().set(index, {});
          if (has_coords) {
            coords.set(index, {});
          }
        }
      }
    }
  };

  static cuda::BlockShape block_shape(const ApplyInputs& inputs) {
    const size_t coords = inputs.pixel_coords.data != nullptr ? sizeof(CoordsTile) : 0;
    return {kThreads, static_cast<int>((sizeof(Tiles) + coords) * kStages * kWarps)};
  }

  // Starts the first loads. Results go to `batch`, which is contiguous or null.
  __device__ TileStream(const ApplyInputs& inputs, const Split& split, int64_t image, int64_t part,
                        const std::array<Source, kImages>& sources, void* batch)
      : warp_(cuda::uniform(cuda::warp_index())),
        split_(split),
        sources_(sources),
        coords_(inputs.pixel_coords, split.width, image),
        has_coords_(inputs.pixel_coords.data != nullptr),
        batch_(static_cast<T*>(batch)),
        image_offset_(image * split.pixels * sources[0].channels()),
        first_(part * split.part_start + int64_t{kTilePixels} * warp_),
        end_(std::min(part * split.part_start + split.reach, split.pixels)) {
    prefetch(first_, 0);
  }

  // After a transform, prepares another over the same tiles, which writes nothing.
  __device__ void rewind() {
    batch_ = nullptr;
    prefetch(first_, 0);
  }

  // Calls `compute(tile)` for each of the warp's tiles, and writes out the pixels that it leaves.
  template <typename Compute>
  __device__ void transform(const Compute& compute) {
    int stage = 0;
#pragma unroll 1
    for (int64_t first = first_; first < end_; first += split_.step, stage ^= 1) {
      prefetch(first + split_.step, stage ^ 1);
      __pipeline_wait_prior(1);
      __syncwarp();  // each lane waited for its own copies, and reads its neighbours'

      Tiles& tiles = tiles_of(stage);
      compute(Loaded{tiles, coords_of(stage), has_coords_, split_, first});
      if (batch_ != nullptr) {
        __syncwarp();
        write_tile(tiles.front(), {first, split_.pixels}, sources_.back(), batch_ + image_offset_);
      }
      __syncwarp();  // the next prefetch overwrites this stage
    }
  }

 private:
  __device__ static Tiles* all_tiles() {
    extern __shared__ uint4 dynamic_shared[];
    return reinterpret_cast<Tiles*>(dynamic_shared);
  }
  [[nodiscard]] __device__ Tiles& tiles_of(int stage) const {
    return all_tiles()[stage * kWarps + warp_];
  }
  [[nodiscard]] __device__ CoordsTile& coords_of(int stage) const {
    auto* all_coords = reinterpret_cast<CoordsTile*>(all_tiles() + ptrdiff_t{kStages} * kWarps);
    return all_coords[stage * kWarps + warp_];
  }

  __device__ void prefetch(int64_t first, int stage) {
    const auto for_each_source = [&](const auto& start) {
#pragma unroll
      for (int index = 0; index < kImages; ++index) {
        start(sources_[index], tiles_of(stage)[index]);
      }
      if (has_coords_) {
        start(coords_, coords_of(stage));
      }
    };
    // The usual tile takes one test, not one for each source.
    if (kAllPacked && first + kTilePixels <= end_) {
      for_each_source([&](const auto& source, auto& tile) { source.prefetch_packed(first, tile); });
    } else if (first < end_) {
      for_each_source(
          [&](const auto& source, auto& tile) { source.prefetch({first, split_.pixels}, tile); });
    }
    __pipeline_commit();  // even when empty, so that the wait keeps count
  }

  int warp_;
  const Split& split_;
  std::array<Source, kImages> sources_;
  PixelSource<float, 2, kAllPacked> coords_;
  bool has_coords_;
  T* batch_;
  int64_t image_offset_;
  int64_t first_;
  int64_t end_;
};

}  // namespace onepass::isp
