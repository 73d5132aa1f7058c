// Slicing a bilateral grid on the GPU. These kernels take any coordinates; grid_regular.cuh has
// faster ones for a mesh of them.
//
// The pixels' own results are a plain gather. For the grid's gradient every pixel has 96 terms, too
// many to add one by one. So a warp takes a tile of pixels, and goes through the few cells that
// they fall in. For each it gathers that cell's pixels, sums their terms in registers, and adds 96
// totals.
#include <climits>

#include "exact_sum.cuh"
#include "isp/grid_pixels.cuh"
#include "isp/grid_regular.cuh"
#include "reduce.cuh"

namespace onepass::isp {
namespace {

using cuda::kWarpSize;
using grid::Color;
using grid::Images;
using grid::kTileRows;
using grid::Numbering;
using grid::Slicer;
namespace regular = grid::regular;

constexpr int kThreads = 256;
constexpr int kTileWarps = 4;
constexpr int kTileBlocksAtOnce = 4;
constexpr int kNoCell = INT_MAX;

// For the kernels that give a thread to each value of some grids.
struct GridValue {
  int64_t grid;
  int stored;

  static int64_t blocks(int64_t grids, const GridShape& shape) {
    return grids * ceil_div(shape.values(), kThreads);
  }

  __device__ explicit GridValue(const GridShape& shape) {
    const unsigned per_grid = (shape.values() + kThreads - 1) / kThreads;
    grid = blockIdx.x / per_grid;
    stored = static_cast<int>(blockIdx.x % per_grid) * kThreads + cuda::thread_index();
  }
};

__global__ void __launch_bounds__(kThreads)
    fill_slots(const __grid_constant__ Slicer slicer, float* slots) {
  const GridValue own(slicer.inputs.shape);
  if (own.stored < slicer.inputs.shape.values()) {
    slicer.fill_slot(slots, own.grid, own.stored);
  }
}

template <bool kIsBackward, bool kIsFloat>
__global__ void __launch_bounds__(kThreads)
    slice_kernel(const __grid_constant__ Slicer slicer, const __grid_constant__ Images upstream,
                 const __grid_constant__ Numbering pixels, Elements<void> result) {
  __shared__ std::array<grid::WarpColors, kThreads / kWarpSize> rooms;
  const int64_t first = cuda::block_index() * kThreads;
  const int thread = cuda::thread_index();
  const auto [image, y, x] = pixels[min(first + thread, pixels.count - 1)];
  const Color gradient = kIsBackward ? grid::color_at<kIsFloat>(upstream, image, y, x) : Color{};
  const Color color = slicer.slice<kIsFloat>(image, y, x, kIsBackward ? &gradient : nullptr);
  grid::store_colors(color, rooms[cuda::warp_index()],
                     first + static_cast<int64_t>(cuda::warp_index() * kWarpSize), pixels.count,
                     grid::known<kIsFloat>(result));
}

// One warp's, in shared memory.
struct Tile {
  std::array<std::array<int, kWarpSize>, kTileRows> cells;      // each pixel's first node
  std::array<uint16_t, size_t{kTileRows} * kWarpSize> members;  // the pixels in one cell
  std::array<float, grid::kCellValues> totals;

  // Lists a cell's pixels in their order. Returns their number, and this lane's next cell.
  __device__ std::pair<int, int> gather(int cell) {
    const int lane = cuda::lane_index();
    int count = 0;
    int next = kNoCell;
#pragma unroll 8
    for (int row = 0; row < kTileRows; ++row) {
      const int own = cells[row][lane];
      const unsigned chosen = __ballot_sync(cuda::kWholeWarp, own == cell ? 1 : 0);
      if (own == cell) {
        members[count + __popc(chosen & ((1U << lane) - 1))] = row * kWarpSize + lane;
      }
      count += __popc(chosen);
      next = own > cell ? min(next, own) : next;
    }
    __syncwarp();
    return {count, next};
  }
};

__device__ int lowest_in_warp(int value) {
  return cuda::reduce_lanes(value, kWarpSize, [](int a, int b) { return min(a, b); });
}

template <bool kIsFloat>
__global__ void __launch_bounds__(kTileWarps* kWarpSize, kTileBlocksAtOnce)
    scatter_kernel(const __grid_constant__ Slicer slicer, const __grid_constant__ Images upstream,
                   const __grid_constant__ Numbering tiles, cuda::ExactSums sums,
                   const bool* is_done) {
  __shared__ std::array<Tile, kTileWarps> all_tiles;
  const int warp = cuda::uniform(cuda::warp_index());
  const int64_t number = cuda::block_index() * kTileWarps + warp;
  if (number >= tiles.count || (is_done != nullptr && is_done[number])) {
    return;
  }
  Tile& tile = all_tiles[warp];
  const Images& images = slicer.inputs.rgb;
  const GridShape& shape = slicer.inputs.shape;
  const auto [image, tile_y, tile_x] = tiles[number];
  const int64_t top = tile_y * kTileRows;
  const int64_t left = tile_x * kWarpSize;
  const int lane = cuda::lane_index();

  int next = kNoCell;
#pragma unroll 8
  for (int row = 0; row < kTileRows; ++row) {
    const int64_t y = min(top + row, images.sizes[1] - 1);
    const int64_t x = min(left + lane, images.sizes[2] - 1);
    const Color rgb = grid::color_at<kIsFloat>(images, image, y, x);
    const int cell = slicer.node_at(slicer.locate<kIsFloat>(image, y, x, rgb).corner(shape));
    tile.cells[row][lane] = y == top + row && x == left + lane ? cell : kNoCell;
    next = min(next, tile.cells[row][lane]);
  }

  for (int cell = lowest_in_warp(next); cell != kNoCell; cell = lowest_in_warp(next)) {
    int count = 0;
    std::tie(count, next) = tile.gather(cell);
    const int place = cell / shape.levels;
    const std::array corner{place % shape.columns, place / shape.columns, cell % shape.levels};
    std::array<float, grid::kCellValues> terms{};
#pragma unroll 1
    for (int member = lane; member < count; member += kWarpSize) {
      const int64_t y = top + tile.members[member] / kWarpSize;
      const int64_t x = left + tile.members[member] % kWarpSize;
      const Color rgb = grid::color_at<kIsFloat>(images, image, y, x);
      const Color gradient = grid::color_at<kIsFloat>(upstream, image, y, x);
      Slicer::scatter(
          slicer.locate<kIsFloat>(image, y, x, rgb), corner, rgb, gradient,
          [&](int index, int entry, float term) { terms[index * kAffineValues + entry] += term; });
    }
    cuda::store_warp_sums(terms, tile.totals.data());
    __syncwarp();
#pragma unroll 1
    for (int value = lane; value < grid::kCellValues; value += kWarpSize) {
      const int64_t node = slicer.node_at(corner, value / kAffineValues);
      sums.add(
          slicer.slot_of(image) * shape.values() + node * kAffineValues + value % kAffineValues,
          tile.totals[value]);
    }
    __syncwarp();
  }
}

__global__ void __launch_bounds__(kThreads)
    finish_gradients(const __grid_constant__ Slicer slicer, cuda::ExactSums sums,
                     Elements<void> gradients) {
  const GridValue own(slicer.inputs.shape);
  const int values = slicer.inputs.shape.values();
  if (own.stored < values) {
    double total = 0;
    slicer.for_each_slot_with(own.grid, [&](int64_t slot) {
      total += sums.total(slot * values + slicer.place_in_slot(own.stored));
    });
    gradients.set(own.grid * values + own.stored, static_cast<float>(total));
  }
}

bool are_floats(const SliceInputs& inputs, const Images& upstream, Elements<void> result = {}) {
  return inputs.rgb.dtype == DType::kFloat32 && inputs.coords.dtype == DType::kFloat32 &&
         upstream.dtype == DType::kFloat32 && result.dtype == DType::kFloat32;
}

template <bool kIsBackward>
void slice_pixels(const CudaContext& context, const SliceInputs& inputs, const Images& upstream,
                  Elements<void> result) {
  Slicer slicer(inputs);
  auto* nodes = context.scratch.array<grid::Affine>(slicer.slots * inputs.shape.nodes());
  cuda::launch(context, fill_slots, GridValue::blocks(slicer.slots, inputs.shape), {kThreads},
               slicer, reinterpret_cast<float*>(nodes));
  slicer.nodes = nodes;
  if (regular::suits(inputs)) {
    const Numbering segments = regular::segments_of(inputs.rgb);
    cuda::launch(context,
                 are_floats(inputs, upstream, result) ? regular::slice_rows<kIsBackward, true>
                                                      : regular::slice_rows<kIsBackward, false>,
                 segments.count, {regular::kThreads, regular::row_bytes(inputs.shape)}, slicer,
                 upstream, segments, result);
    return;
  }
  const Numbering pixels(inputs.rgb, inputs.rgb.sizes[2], inputs.rgb.sizes[1]);
  cuda::launch(context,
               are_floats(inputs, upstream, result) ? slice_kernel<kIsBackward, true>
                                                    : slice_kernel<kIsBackward, false>,
               ceil_div(pixels.count, kThreads), {kThreads}, slicer, upstream, pixels, result);
}

}  // namespace

void slice_forward(const CudaContext& context, const SliceInputs& inputs, Elements<void> result) {
  slice_pixels<false>(context, inputs, {}, result);
}

void slice_backward(const CudaContext& context, const SliceInputs& inputs, const Images& upstream,
                    const SliceGradients& gradients) {
  if (gradients.rgb.data != nullptr) {
    slice_pixels<true>(context, inputs, upstream, gradients.rgb);
  }
  if (gradients.grids.data == nullptr) {
    return;
  }
  const Slicer slicer(inputs);
  const int64_t count = slicer.slots * inputs.shape.values();
  const int64_t limbs = count * cuda::ExactSums::kLimbs;
  const cuda::ExactSums sums{context.scratch.array<unsigned long long>(limbs), count};
  cuda::check(cudaMemsetAsync(sums.limbs, 0, limbs * sizeof(*sums.limbs), context.stream),
              "clearing the grids' gradient");
  const Numbering tiles(inputs.rgb, ceil_div(inputs.rgb.sizes[2], kWarpSize),
                        ceil_div(inputs.rgb.sizes[1], kTileRows));
  const bool is_float = are_floats(inputs, upstream);
  bool* is_done = nullptr;
  if (regular::suits(inputs)) {
    is_done = context.scratch.array<bool>(tiles.count);
    cuda::launch(context, is_float ? regular::scatter_tiles<true> : regular::scatter_tiles<false>,
                 tiles.count, {regular::kLevelWarps * kWarpSize}, slicer, upstream, tiles, sums,
                 is_done);
  }
  if (!regular::suits(inputs) || inputs.coords.data != nullptr) {
    cuda::launch(context, is_float ? scatter_kernel<true> : scatter_kernel<false>,
                 ceil_div(tiles.count, kTileWarps), {kTileWarps * kWarpSize}, slicer, upstream,
                 tiles, sums, is_done);
  }
  cuda::launch(context, finish_gradients, GridValue::blocks(inputs.choice.rows, inputs.shape),
               {kThreads}, slicer, sums, gradients.grids);
}

}  // namespace onepass::isp
