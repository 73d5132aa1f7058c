// Slicing where a row of pixels shares its weights in y, and a column its weights in x. That holds
// with no coordinates, and with the mesh of them that trainers pass. Each block checks it.
//
// For the pixels' own results, a block first blends the two rows of nodes around its row of pixels.
// That halves what each pixel gathers. For the grid's gradient, a block takes a tile, and each warp
// some of the levels. A lane keeps to one column, so it needs its weights in x only once.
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
// A tile's pixels are mostly near a few adjacent levels, so more warps would stand idle.
inline constexpr int kLevelWarps = 4;

// Where cells hold only a few pixels, the shared work would outweigh theirs.
inline bool suits(const SliceInputs& inputs) {
  constexpr int64_t kLeastCellSide = 8;
  const GridShape& shape = inputs.shape;
  return shape.columns * shape.levels <= kMostRowNodes &&
         inputs.rgb.sizes[1] >= kLeastCellSide * shape.rows &&
         inputs.rgb.sizes[2] >= kLeastCellSide * shape.columns;
}

inline Numbering segments_of(const Images& images) {
  return {images, ceil_div(images.sizes[2], kSegment), images.sizes[1]};
}

inline int row_bytes(const GridShape& shape) {
  return shape.columns * shape.levels * static_cast<int>(sizeof(Affine));
}

// The places, but not the levels, of the pixels that `pixel_of(turn)` gives as y and x. With one
// branch around them all, the coordinates' loads are in flight together.
template <bool kIsFloat, size_t kTurns, typename PixelOf>
__device__ std::array<Position, kTurns> place_each(const Slicer& slicer, int64_t image,
                                                   const PixelOf& pixel_of) {
  std::array<Position, kTurns> positions;
  if (slicer.inputs.coords.data == nullptr) {
#pragma unroll
    for (size_t turn = 0; turn < kTurns; ++turn) {
      const auto [y, x] = pixel_of(static_cast<int>(turn));
      positions[turn] = slicer.locate_by_number(y, x, 0);
    }
  } else {
#pragma unroll
    for (size_t turn = 0; turn < kTurns; ++turn) {
      const auto [y, x] = pixel_of(static_cast<int>(turn));
      positions[turn] = slicer.locate_by_coords<kIsFloat>(image, y, x, 0);
    }
  }
  return positions;
}

__device__ inline void blend_rows(const Slicer& slicer, int64_t image, const Position& position,
                                  float4* blended) {
  const GridShape& shape = slicer.inputs.shape;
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
}

template <bool kIsBackward, bool kIsFloat>
__global__ void __launch_bounds__(kThreads, kIsBackward ? 3 : 4)
    slice_rows(const __grid_constant__ Slicer slicer, const __grid_constant__ Images upstream,
               const __grid_constant__ Numbering segments, Elements<void> result) {
  extern __shared__ float4 blended[];
  __shared__ std::array<WarpColors, kWarps> rooms;
  const Images& images = slicer.inputs.rgb;
  const GridShape& shape = slicer.inputs.shape;
  const auto [image, y, segment] = segments[cuda::block_index()];
  const int64_t width = images.sizes[2];
  const auto gradient_at = [&](int64_t x) {
    return kIsBackward ? color_at<kIsFloat>(upstream, image, y, x) : Color{};
  };
  const auto x_of = [&](int turn) {
    return min(segment * kSegment + static_cast<int64_t>(turn * kThreads) + cuda::thread_index(),
               width - 1);
  };
  std::array<Color, kPixelsPerThread> colors;
  std::array<Color, kPixelsPerThread> gradients;
#pragma unroll
  for (int turn = 0; turn < kPixelsPerThread; ++turn) {
    colors[turn] = color_at<kIsFloat>(images, image, y, x_of(turn));
    gradients[turn] = gradient_at(x_of(turn));
  }
  const auto places = place_each<kIsFloat, kPixelsPerThread + 1>(slicer, image, [&](int turn) {
    return std::array{y, turn < kPixelsPerThread ? x_of(turn) : segment * kSegment};
  });
  const Position& first = places[kPixelsPerThread];
  bool is_level = true;
#pragma unroll
  for (int turn = 0; turn < kPixelsPerThread; ++turn) {
    is_level &= places[turn].along[1] == first.along[1];
  }
  blend_rows(slicer, image, first, blended);

  const int64_t row_start = (image * images.sizes[1] + y) * width;
  const auto left_of = [&](int turn) {
    return segment * kSegment + static_cast<int64_t>(turn * kThreads) +
           static_cast<int64_t>(cuda::warp_index() * kWarpSize);
  };
  const auto store = [&](int turn, const Color& color) {
    store_colors(color, rooms[cuda::warp_index()], row_start + left_of(turn), row_start + width,
                 known<kIsFloat>(result));
  };
  if (__syncthreads_and(is_level ? 1 : 0) == 0) {
#pragma unroll 1
    for (int turn = 0; turn < kPixelsPerThread; ++turn) {
      const Color gradient = gradient_at(x_of(turn));
      store(turn, slicer.slice<kIsFloat>(image, y, x_of(turn), kIsBackward ? &gradient : nullptr));
    }
    return;
  }
#pragma unroll
  for (int turn = 0; turn < kPixelsPerThread; ++turn) {
    if (left_of(turn) >= width) {
      return;
    }
    const Position position{{places[turn].along[0], 0, slicer.level_of(colors[turn])}};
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
    store(turn, slicer.between_levels(levels, position, corner, colors[turn],
                                      kIsBackward ? &gradients[turn] : nullptr));
  }
}

// A pixel that adds nothing has a level that is near no node.
struct TileRow {
  std::array<float, kWarpSize> level;
  std::array<std::array<float, kWarpSize>, 3> rgb, upstream;
  float lower_share;
  int upper_node;
};

__device__ inline void store_pixel(const Slicer& slicer, const Position& position, const Color& rgb,
                                   const Color& gradient, bool counts, TileRow& row) {
  const int lane = cuda::lane_index();
  row.level[lane] = counts ? slicer.level_of(rgb) : -1;
#pragma unroll
  for (int channel = 0; channel < 3; ++channel) {
    row.rgb[channel][lane] = counts ? rgb[channel] : 0;
    row.upstream[channel][lane] = counts ? gradient[channel] : 0;
  }
  if (lane == 0) {
    row.upper_node = position.corner(slicer.inputs.shape)[1];
    row.lower_share = position.along[1] - static_cast<float>(row.upper_node);
  }
}

// Of the upper node's 12 values and then the lower one's, before the weights in x.
using ColumnSums = std::array<float, size_t{2} * kAffineValues>;
// Of the four places around a cell, on one level.
using LevelSums = std::array<float, kCellValues / 2>;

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

// Calls `body(node, first, count)` for each run of lanes that have the same node.
template <typename Body>
__device__ void for_each_run(int own_node, const Body& body) {
#pragma unroll 1
  for (int first = 0, count = 0; first < kWarpSize; first += count) {
    const int node = __shfl_sync(cuda::kWholeWarp, own_node, first);
    const unsigned others = __ballot_sync(cuda::kWholeWarp, own_node != node ? 1 : 0) >> first;
    count = others == 0 ? kWarpSize - first : __ffs(static_cast<int>(others)) - 1;
    body(node, first, count);
  }
}

// Adds up the columns of the lanes that are in the cell at `corner`.
__device__ inline void add_columns(const Slicer& slicer, int64_t image,
                                   const std::array<int, 3>& corner, const ColumnSums& column,
                                   bool is_in_cell, float far_share, LevelSums& totals,
                                   cuda::ExactSums sums) {
  constexpr int kValues = kCellValues / 2;
  LevelSums terms;
#pragma unroll
  for (int value = 0; value < kValues; ++value) {
    const int place = value / kAffineValues;
    const float own = is_in_cell ? column[place / 2 * kAffineValues + value % kAffineValues] : 0;
    terms[value] = (place % 2 == 0 ? 1 - far_share : far_share) * own;
  }
  cuda::store_warp_sums(terms, totals.data());
  __syncwarp();
  const int64_t slot = slicer.slot_of(image) * slicer.inputs.shape.values();
#pragma unroll 1
  for (int value = cuda::lane_index(); value < kValues; value += kWarpSize) {
    const int64_t node = slicer.node_at(corner, 2 * (value / kAffineValues));
    sums.add(slot + node * kAffineValues + value % kAffineValues, totals[value]);
  }
  __syncwarp();
}

// Marks in `is_done` each tile whose coordinates let it add its part.
template <bool kIsFloat>
__global__ void __launch_bounds__(kLevelWarps* kWarpSize, 6)
    scatter_tiles(const __grid_constant__ Slicer slicer, const __grid_constant__ Images upstream,
                  const __grid_constant__ Numbering tiles, cuda::ExactSums sums, bool* is_done) {
  __shared__ std::array<TileRow, kTileRows> rows;
  __shared__ std::array<LevelSums, kLevelWarps> totals;
  const Images& images = slicer.inputs.rgb;
  const GridShape& shape = slicer.inputs.shape;
  const auto [image, tile_y, tile_x] = tiles[cuda::block_index()];
  const int warp = cuda::uniform(cuda::warp_index());
  const int lane = cuda::lane_index();
  const int64_t x = min(tile_x * kWarpSize + lane, images.sizes[2] - 1);
  const Position top = slicer.locate<kIsFloat>(image, tile_y * kTileRows, x, {});
  const auto is_like_first = [](float value) {
    return value == __shfl_sync(cuda::kWholeWarp, value, 0);
  };

  bool is_mesh = __all_sync(cuda::kWholeWarp, is_like_first(top.along[1]) ? 1 : 0) != 0;
  const int rows_to_read = is_mesh ? kTileRows : 0;
  constexpr int kRowsAtOnce = 4;
#pragma unroll 1
  for (int first = warp * kRowsAtOnce; first < rows_to_read; first += kLevelWarps * kRowsAtOnce) {
    const auto y_of = [&](int turn) {
      return min(tile_y * kTileRows + first + turn, images.sizes[1] - 1);
    };
    std::array<Color, kRowsAtOnce> colors;
    std::array<Color, kRowsAtOnce> gradients;
#pragma unroll
    for (int turn = 0; turn < kRowsAtOnce; ++turn) {
      colors[turn] = color_at<kIsFloat>(images, image, y_of(turn), x);
      gradients[turn] = color_at<kIsFloat>(upstream, image, y_of(turn), x);
    }
    const auto positions = place_each<kIsFloat, kRowsAtOnce>(
        slicer, image, [&](int turn) { return std::array{y_of(turn), x}; });
#pragma unroll
    for (int turn = 0; turn < kRowsAtOnce; ++turn) {
      const Position& position = positions[turn];
      is_mesh &= is_like_first(position.along[1]) && position.along[0] == top.along[0];
      const bool counts = x == tile_x * kWarpSize + lane &&
                          y_of(turn) == tile_y * kTileRows + first + turn &&
                          is_finite(colors[turn]) && is_finite(gradients[turn]);
      store_pixel(slicer, position, colors[turn], gradients[turn], counts, rows[first + turn]);
    }
  }
  is_mesh = __syncthreads_and(is_mesh ? 1 : 0) != 0;
  if (cuda::thread_index() == 0) {
    is_done[cuda::block_index()] = is_mesh;
  }
  if (!is_mesh) {
    return;
  }

  static_assert(kTileRows == kWarpSize, "a lane stands for each row");
  const int near_node = top.corner(shape)[0];
  const float far_share = top.along[0] - static_cast<float>(near_node);
  for_each_run(rows[lane].upper_node, [&](int upper_node, int first_row, int row_count) {
#pragma unroll 1
    for (int level = warp; level < shape.levels; level += kLevelWarps) {
      ColumnSums column{};
      if (sum_column(&rows[first_row], row_count, level, column)) {
        for_each_run(near_node, [&](int node, int first, int count) {
          add_columns(slicer, image, {node, upper_node, level}, column,
                      lane >= first && lane < first + count, far_share, totals[warp], sums);
        });
      }
    }
  });
}

}  // namespace onepass::isp::grid::regular
