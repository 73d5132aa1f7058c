// Slicing with no coordinates, where a row of pixels shares its weights in y, and a column in x.
//
// For the pixels' own results, a block first blends the two rows of nodes around its row of pixels.
// That halves what each pixel gathers. For the grid's gradient, a block takes a tile between four
// places, and each warp one level. A lane keeps to one column, so it needs its weights in x only
// once.
#pragma once

#include "exact_sum.cuh"
#include "isp/grid_pixels.cuh"
#include "reduce.cuh"

namespace onepass::isp::grid::regular {

using cuda::kWarpSize;

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kPixelsPerThread = 4;
inline constexpr int kSegment = kThreads * kPixelsPerThread;
inline constexpr int kMostRowNodes = 512;
inline constexpr int kRowsPerWarp = 5;
inline constexpr int kMostTileRows = kWarps * kRowsPerWarp;

// Where cells hold only a few pixels, the shared work would outweigh theirs.
inline bool suits(const SliceInputs& inputs) {
  constexpr int64_t kLeastCellSide = 8;
  const GridShape& shape = inputs.shape;
  return inputs.coords.data == nullptr && shape.columns * shape.levels <= kMostRowNodes &&
         inputs.rgb.sizes[1] >= kLeastCellSide * shape.rows &&
         inputs.rgb.sizes[2] >= kLeastCellSide * shape.columns;
}

inline Numbering segments_of(const Images& images) {
  return {images, ceil_div(images.sizes[2], kSegment), images.sizes[1]};
}

inline int row_bytes(const GridShape& shape) {
  return shape.columns * shape.levels * static_cast<int>(sizeof(Affine));
}

__device__ inline void blend_rows(const Slicer& slicer, int64_t image, int64_t y, float4* blended) {
  const GridShape& shape = slicer.inputs.shape;
  const Position position = slicer.locate_pixel(y, 0, {});
  const int row = position.corner(shape)[1];
  const float lower_share = position.along[1] - static_cast<float>(row);
  const float upper_share = 1 - lower_share;
  const int vectors = shape.columns * shape.levels * kAffineValues / 4;
  const auto* upper = reinterpret_cast<const float4*>(
      slicer.nodes + slicer.slot_of(image) * shape.nodes() + slicer.node_at({0, row, 0}));
  for (int index = cuda::thread_index(); index < vectors; index += kThreads) {
    const float4 a = upper[index];
    const float4 b = upper[vectors + index];
    blended[index] = {upper_share * a.x + lower_share * b.x, upper_share * a.y + lower_share * b.y,
                      upper_share * a.z + lower_share * b.z, upper_share * a.w + lower_share * b.w};
  }
  __syncthreads();
}

template <bool kIsBackward, bool kIsFloat>
__global__ void __launch_bounds__(kThreads, 4)
    slice_rows(const __grid_constant__ Slicer slicer, const __grid_constant__ Images upstream,
               const __grid_constant__ Numbering segments, Elements<void> result) {
  extern __shared__ float4 blended[];
  __shared__ std::array<WarpColors, kWarps> rooms;
  const Images& images = slicer.inputs.rgb;
  const GridShape& shape = slicer.inputs.shape;
  const auto [image, y, segment] = segments[cuda::block_index()];
  const int64_t width = images.sizes[2];
  const auto x_of = [&](int turn) {
    return min(segment * kSegment + turn * kThreads + cuda::thread_index(), width - 1);
  };
  std::array<Color, kPixelsPerThread> colors, gradients;
#pragma unroll
  for (int turn = 0; turn < kPixelsPerThread; ++turn) {
    colors[turn] = color_at<kIsFloat>(images, image, y, x_of(turn));
    gradients[turn] = kIsBackward ? color_at<kIsFloat>(upstream, image, y, x_of(turn)) : Color{};
  }
  blend_rows(slicer, image, y, blended);

  const int64_t row_start = (image * images.sizes[1] + y) * width;
#pragma unroll
  for (int turn = 0; turn < kPixelsPerThread; ++turn) {
    const int64_t left = segment * kSegment + turn * kThreads + cuda::warp_index() * kWarpSize;
    if (left >= width) {
      return;
    }
    const Position position = slicer.locate_pixel(y, x_of(turn), colors[turn]);
    const std::array<int, 3> corner = position.corner(shape);
    const float share = position.along[0] - static_cast<float>(corner[0]);
    const Affine* nodes =
        reinterpret_cast<const Affine*>(blended) + slicer.node_at({corner[0], 0, corner[2]});
    std::array<Affine, 2> levels;
#pragma unroll
    for (int level = 0; level < 2; ++level) {
      const Affine near = nodes[level];
      const Affine far = nodes[shape.levels + level];
#pragma unroll
      for (int entry = 0; entry < kAffineValues; ++entry) {
        levels[level].values[entry] = (1 - share) * near.values[entry] + share * far.values[entry];
      }
    }
    const Color color = slicer.between_levels(levels, position, corner, colors[turn],
                                              kIsBackward ? &gradients[turn] : nullptr);
    store_colors(color, rooms[cuda::warp_index()], row_start + left, row_start + width,
                 known<kIsFloat>(result));
  }
}

// Cuts one side of an image into tiles, none of which crosses a node. Some may be empty.
class Cuts {
 public:
  struct Piece {
    int node;  // the one before it
    int64_t start;
    int size;
  };

  Cuts(int64_t pixels, int nodes, int most_in_tile)
      : pixels_(pixels),
        cells_(nodes - 1),
        in_cell_(ceil_div(widest_cell(), most_in_tile)),
        tile_side_(narrow(ceil_div(widest_cell(), in_cell_.divisor()))) {}

  [[nodiscard]] int64_t tiles() const { return cells_.divisor() * in_cell_.divisor(); }

  __device__ Piece operator[](int64_t tile) const {
    const auto [cell, within] = in_cell_.divide(tile);
    const int64_t start = start_of(cell) + within * tile_side_;
    const int64_t end = cell + 1 == cells_.divisor() ? pixels_ : start_of(cell + 1);
    return {static_cast<int>(cell), start, static_cast<int>(min(end - start, int64_t{tile_side_}))};
  }

 private:
  // The last also holds the pixel that lies on the last node.
  [[nodiscard]] int64_t widest_cell() const { return (pixels_ - 1) / cells_.divisor() + 1; }

  [[nodiscard]] __device__ int64_t start_of(int64_t cell) const {
    const auto [quotient, remainder] = cells_.divide(cell * (pixels_ - 1));
    return quotient + (remainder > 0 ? 1 : 0);
  }

  int64_t pixels_;
  Divider cells_, in_cell_;
  int tile_side_;
};

struct Tiling {
  Cuts across, down;
  Numbering tiles;

  explicit Tiling(const SliceInputs& inputs)
      : across(inputs.rgb.sizes[2], inputs.shape.columns, kWarpSize),
        down(inputs.rgb.sizes[1], inputs.shape.rows, kMostTileRows),
        tiles(inputs.rgb, across.tiles(), down.tiles()) {}
};

// A pixel that adds nothing has a level that is near no node.
struct TileRow {
  std::array<float, kWarpSize> level;
  std::array<std::array<float, kWarpSize>, 3> rgb, upstream;
  float lower_share;
};

// Of the upper node's 12 values and then the lower one's, before the weights in x.
using ColumnSums = std::array<float, size_t{2} * kAffineValues>;

// Returns whether any lane has a pixel near the level.
__device__ inline bool sum_column(const TileRow* rows, int count, int level, ColumnSums& sums) {
  const int lane = cuda::lane_index();
  bool has_any = false;
#pragma unroll 2
  for (const TileRow* row = rows; row < rows + count; ++row) {
    const float weight = __saturatef(1 - fabsf(row->level[lane] - static_cast<float>(level)));
    if (__any_sync(cuda::kWholeWarp, weight > 0 ? 1 : 0) == 0) {
      continue;
    }
    has_any = true;
    const std::array weights{weight * (1 - row->lower_share), weight * row->lower_share};
#pragma unroll
    for (int entry = 0; entry < 2 * kAffineValues; ++entry) {
      const float share = weights[entry / kAffineValues] * row->upstream[entry / 4 % 3][lane];
      sums[entry] += entry % 4 < 3 ? share * row->rgb[entry % 4][lane] : share;
    }
  }
  return has_any;
}

template <bool kIsFloat>
__global__ void __launch_bounds__(kThreads, 4)
    scatter_tiles(const __grid_constant__ Slicer slicer, const __grid_constant__ Images upstream,
                  const __grid_constant__ Tiling tiling, cuda::ExactSums sums) {
  constexpr int kLevelValues = kCellValues / 2;
  __shared__ std::array<TileRow, kMostTileRows> rows;
  __shared__ std::array<std::array<float, kLevelValues>, kWarps> totals;
  const auto [image, tile_y, tile_x] = tiling.tiles[cuda::block_index()];
  const Cuts::Piece across = tiling.across[tile_x];
  const Cuts::Piece down = tiling.down[tile_y];
  if (across.size <= 0 || down.size <= 0) {
    return;
  }
  const int warp = cuda::uniform(cuda::warp_index());
  const int lane = cuda::lane_index();
  const int64_t x = across.start + min(lane, across.size - 1);
#pragma unroll
  for (int turn = 0; turn < kRowsPerWarp; ++turn) {
    TileRow& row = rows[turn * kWarps + warp];
    const int64_t y = down.start + min(turn * kWarps + warp, down.size - 1);
    const Color rgb = color_at<kIsFloat>(slicer.inputs.rgb, image, y, x);
    const Color gradient = color_at<kIsFloat>(upstream, image, y, x);
    const Position position = slicer.locate_pixel(y, x, rgb);
    const bool counts = lane < across.size && is_finite(rgb) && is_finite(gradient);
    row.level[lane] = counts ? position.along[2] : -1;
#pragma unroll
    for (int channel = 0; channel < 3; ++channel) {
      row.rgb[channel][lane] = counts ? rgb[channel] : 0;
      row.upstream[channel][lane] = counts ? gradient[channel] : 0;
    }
    if (lane == 0) {
      row.lower_share = position.along[1] - static_cast<float>(down.node);
    }
  }
  __syncthreads();

  const GridShape& shape = slicer.inputs.shape;
  const float far_share = slicer.locate_pixel(0, x, {}).along[0] - static_cast<float>(across.node);
  for (int level = warp; level < shape.levels; level += kWarps) {
    ColumnSums column{};
    if (!sum_column(rows.data(), down.size, level, column)) {
      continue;
    }
    std::array<float, kLevelValues> terms;
#pragma unroll
    for (int value = 0; value < kLevelValues; ++value) {
      const int place = value / kAffineValues;
      terms[value] = (place % 2 == 0 ? 1 - far_share : far_share) *
                     column[place / 2 * kAffineValues + value % kAffineValues];
    }
    cuda::store_warp_sums(terms, totals[warp].data());
    __syncwarp();
#pragma unroll 1
    for (int value = lane; value < kLevelValues; value += kWarpSize) {
      const int64_t node =
          slicer.node_at({across.node, down.node, level}, 2 * (value / kAffineValues));
      sums.add(
          slicer.slot_of(image) * shape.values() + node * kAffineValues + value % kAffineValues,
          totals[warp][value]);
    }
    __syncwarp();
  }
}

}  // namespace onepass::isp::grid::regular
