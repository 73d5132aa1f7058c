// The camera model on the GPU: one kernel forward, and one backward plus a small one that turns
// the blocks' sums into the parameters' gradients.
//
// Blocks stay resident and stream tiles, so deriving an image's constants and reducing its forty
// gradient sums are paid once per block.
#include <algorithm>
#include <array>

#include "isp/pixel_tile.cuh"
#include "launch.cuh"
#include "onepass/isp/apply.h"
#include "onepass/isp/image_constants.h"
#include "onepass/isp/pixel_math.h"
#include "reduce.cuh"

namespace onepass::isp {
namespace {

#ifndef ISP_FSTAGES
#define ISP_FSTAGES 2
#endif
#ifndef ISP_BSTAGES
#define ISP_BSTAGES 2
#endif
#ifndef ISP_FBLOCKS
#define ISP_FBLOCKS 5
#endif
#ifndef ISP_BBLOCKS
#define ISP_BBLOCKS 3
#endif
#ifndef ISP_WAVES
#define ISP_WAVES 1
#endif
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * cuda::kWarpSize;
constexpr int kForwardStages = ISP_FSTAGES;
constexpr int kBackwardStages = ISP_BSTAGES;
constexpr int kFinishWarps = 32;

using CoordsTile = PixelTile<float, 2>;

// Each image is shared by `parts` blocks, whose warps take its tiles in turn.
struct Split {
  Divider parts;
  Divider width;
  int64_t pixels;
  int64_t blocks;

  Split(const ApplyInputs& inputs, int64_t resident_blocks)
      : width(inputs.width()), pixels(inputs.pixels()) {
    // One wave where the images fill it evenly enough; otherwise several, to shorten the last.
    const int64_t images = inputs.images();
    const int64_t wanted = images * 8 <= resident_blocks ? resident_blocks / images
                                                         : ceil_div(4 * resident_blocks, images);
    parts = Divider(std::min(wanted, ceil_div(pixels, int64_t{kWarps} * kTilePixels)));
    blocks = images * parts.divisor();
  }
};

// A warp's ring of tiles in shared memory, kStages - 1 of them loading while it computes on one.
// `kImages` is 1 for the pixels alone and 2 with their upstream gradients.
template <typename T, int kImages, int kStages>
class TileStream {
 public:
  using Tiles = std::array<PixelTile<T, 3>, kImages>;

  static cuda::BlockShape block_shape(const ApplyInputs& inputs) {
    const size_t coords = inputs.pixel_coords.data != nullptr ? sizeof(CoordsTile) : 0;
    return {kThreads, static_cast<int>((sizeof(Tiles) + coords) * kStages * kWarps)};
  }

  __device__ TileStream(const ApplyInputs& inputs, const Split& split, int64_t image, int64_t part,
                        const std::array<PixelSource<T, 3>, kImages>& sources)
      : split_(split),
        sources_(sources),
        coords_(inputs.pixel_coords, split.width, image),
        has_coords_(inputs.pixel_coords.data != nullptr),
        to_sensor_(inputs),
        first_((part * kWarps + cuda::warp_index()) * kTilePixels) {
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) {
      prefetch(first_ + stage * step(), stage);
    }
  }

  // Replaces each pixel with `compute(pixel, its upstream gradient, position)`, and writes the
  // results to the contiguous `image` unless that is null.
  template <typename Compute>
  __device__ void transform(T* image, const Compute& compute) {
    int stage = 0;
    for (int64_t first = first_; first < split_.pixels; first += step()) {
      prefetch(first + (kStages - 1) * step(), (stage == 0 ? kStages : stage) - 1);
      __pipeline_wait_prior(kStages - 1);
      __syncwarp();  // each lane waited for its own copies, and reads its neighbours'

      Tiles& tiles = tiles_of(stage);
      LanePixels<3> pixels = tiles.front().get();
      const LanePixels<3> upstream = tiles.back().get();
      const LanePixels<2> positions = has_coords_ ? coords_of(stage).get() : centres(first);
#pragma unroll
      for (int index = 0; index < kLanePixels; ++index) {
        pixels[index] = compute(pixels[index], upstream[index],
                                to_sensor_(positions[index][0], positions[index][1]));
      }
      if (image != nullptr) {
        tiles.front().set(pixels);
        __syncwarp();
        write_tile(tiles.front(), span_at(first), sources_.back(), image);
      }
      __syncwarp();  // the next prefetch overwrites this stage
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
  }

 private:
  [[nodiscard]] __device__ int64_t step() const {
    return split_.parts.divisor() * kWarps * kTilePixels;
  }

  [[nodiscard]] __device__ TileSpan span_at(int64_t first) const {
    return {first, static_cast<int>(std::min(split_.pixels - first, int64_t{kTilePixels}))};
  }

  __device__ static Tiles* all_tiles() {
    extern __shared__ uint4 dynamic_shared[];
    return reinterpret_cast<Tiles*>(dynamic_shared);
  }
  __device__ static Tiles& tiles_of(int stage) {
    return all_tiles()[stage * kWarps + cuda::warp_index()];
  }
  __device__ static CoordsTile& coords_of(int stage) {
    auto* all_coords = reinterpret_cast<CoordsTile*>(all_tiles() + ptrdiff_t{kStages} * kWarps);
    return all_coords[stage * kWarps + cuda::warp_index()];
  }

  __device__ void prefetch(int64_t first, int stage) {
    if (first < split_.pixels) {
#pragma unroll
      for (int index = 0; index < kImages; ++index) {
        sources_[index].prefetch(span_at(first), tiles_of(stage)[index]);
      }
      if (has_coords_) {
        coords_.prefetch(span_at(first), coords_of(stage));
      }
    }
    __pipeline_commit();  // even when empty, so that the waits keep count
  }

  [[nodiscard]] __device__ LanePixels<2> centres(int64_t first) const {
    const auto [row, column] = split_.width.divide(first + int64_t{kLanePixels} * cuda::lane_index());
    const auto reach = [](int64_t count) {
      return static_cast<int>(std::min(count, int64_t{kLanePixels}));
    };
    int left_in_row = reach(split_.width.divisor() - column);
    Position<float> centre{static_cast<float>(column) + 0.5F, static_cast<float>(row) + 0.5F};
    LanePixels<2> positions;
#pragma unroll
    for (Position<float>& position : positions) {
      position = centre;
      centre[0] += 1;
      if (--left_in_row == 0) {
        centre = {0.5F, centre[1] + 1};
        left_in_row = reach(split_.width.divisor());
      }
    }
    return positions;
  }

  const Split& split_;
  std::array<PixelSource<T, 3>, kImages> sources_;
  PixelSource<float, 2> coords_;
  bool has_coords_;
  SensorMapping to_sensor_;
  int64_t first_;
};

template <typename T>
using ForwardStream = TileStream<T, 1, kForwardStages>;
template <typename T>
using BackwardStream = TileStream<T, 2, kBackwardStages>;

// Two warps share the work, while the first tiles are on their way.
__device__ const ImageConstants& derive_constants(const ApplyInputs& inputs, const ImageRows& rows) {
  __shared__ ImageConstants constants;
  if (cuda::thread_index() < 3 && rows.has_camera()) {
    constants.channels[cuda::thread_index()] =
        channel_constants(inputs.tables, rows.camera, cuda::thread_index());
  } else if (cuda::thread_index() == cuda::kWarpSize) {
    constants.frame = frame_constants(inputs.tables, rows.frame);
  }
  __syncthreads();
  return constants;
}

#ifdef ISP_REGS
#define CONSTANTS const ImageConstants
#else
#define CONSTANTS const ImageConstants&
#endif

template <typename T>
__device__ T* image_in(void* batch, const ApplyInputs& inputs, int64_t image) {
  return batch != nullptr ? static_cast<T*>(batch) + image * inputs.pixels() * inputs.channels()
                          : nullptr;
}

template <typename T>
__global__ void __launch_bounds__(kThreads, ISP_FBLOCKS)
    camera_forward(const __grid_constant__ ApplyInputs inputs, const __grid_constant__ Split split,
                   void* out) {
  const int64_t block = cuda::block_index();
  const auto [image, part] = split.parts.divide(block);
  ForwardStream<T> stream(inputs, split, image, part, {{{inputs.rgb, split.width, image}}});
  const ImageRows rows(inputs, image);
  CONSTANTS constants = derive_constants(inputs, rows);
  T* target = image_in<T>(out, inputs, image);
  with_pipeline(rows, [&](auto pipeline) {
    stream.transform(target, [&](const Rgb<float>& pixel, const Rgb<float>&, Position<float> at) {
      return pipeline.forward(constants, pixel, at);
    });
  });
}

__device__ void clear(float* values, int64_t count) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < count; index += step) {
    values[index] = 0;
  }
}

__device__ void store_block_sums(const GradientSums<float>& sums, GradientSums<float>& target) {
  __shared__ std::array<GradientSums<float>, kWarps> per_warp;
  cuda::store_warp_sums(sums, per_warp[cuda::warp_index()].data());
  __syncthreads();
  if (cuda::thread_index() < slot::kCount) {
    float total = 0;
#pragma unroll
    for (const GradientSums<float>& warp : per_warp) {
      total += warp[cuda::thread_index()];
    }
    target[cuda::thread_index()] = total;
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, ISP_BBLOCKS)
    camera_backward(const __grid_constant__ ApplyInputs inputs, const __grid_constant__ Split split,
                    const __grid_constant__ ImageView grad_out, ApplyGradients gradients,
                    GradientSums<float>* block_sums) {
  const int64_t block = cuda::block_index();
  const auto [image, part] = split.parts.divide(block);
  BackwardStream<T> stream(inputs, split, image, part,
                           {{{inputs.rgb, split.width, image}, {grad_out, split.width, image}}});
  const ImageRows rows(inputs, image);
  CONSTANTS constants = derive_constants(inputs, rows);
  T* target = image_in<T>(gradients.rgb, inputs, image);
  GradientSums<float> sums{};
  with_pipeline(rows, [&](auto pipeline) {
    stream.transform(target,
                     [&](const Rgb<float>& pixel, const Rgb<float>& grad, Position<float> at) {
                       return pipeline.backward(constants, pixel, at, grad, sums);
                     });
  });
  store_block_sums(sums, block_sums[block]);
  // The next kernel writes only the rows that images use. Clearing here saves four memsets.
  if (gradients.wants_tables()) {
    clear(gradients.tables.exposure, inputs.frame.rows);
    clear(gradients.tables.color, inputs.frame.rows * kColorValues);
    clear(gradients.tables.vignetting, inputs.camera.rows * 3 * kVignettingValues);
    clear(gradients.tables.crf, inputs.camera.rows * 3 * kCrfValues);
  }
}

__device__ bool is_first_to_use(const RowChoice& choice, int64_t image) {
  bool is_first = true;
  for (int64_t other = cuda::thread_index(); is_first && other < image; other += blockDim.x) {
    is_first = choice[other] != choice[image];
  }
  return __syncthreads_and(static_cast<int>(is_first)) != 0;
}

// Two items per image, its frame and its camera. The first image to use a row sums for all that
// do, a lane per slot and a warp per block of the backward kernel.
__global__ void __launch_bounds__(kFinishWarps* cuda::kWarpSize)
    finish_camera_gradients(const __grid_constant__ ApplyInputs inputs, Split split,
                            const GradientSums<float>* block_sums, Tables<float> gradients) {
  __shared__ std::array<std::array<double, cuda::kWarpSize + 1>, kFinishWarps> per_warp;
  __shared__ std::array<float, cuda::kWarpSize> sums;
  const int lane = cuda::lane_index();
  const int warp = cuda::warp_index();
  const int64_t item = cuda::block_index();
  const int64_t image = item / 2;
  const bool is_frame = item % 2 == 0;
  const RowChoice& choice = is_frame ? inputs.frame : inputs.camera;
  const int64_t row = choice[image];
  if (row < 0 || !is_first_to_use(choice, image)) {
    return;
  }
  const int my_slot = std::min(lane + (is_frame ? 0 : slot::kFrameCount), slot::kCount - 1);
  double sum = 0;
#pragma unroll 16
  for (int64_t block = image * split.parts.divisor() + warp; block < split.blocks;
       block += kFinishWarps) {
    const float value = block_sums[block][my_slot];
    sum += choice[split.parts.divide(block).quotient] == row ? value : 0.0F;
  }
  per_warp[warp][lane] = sum;
  __syncthreads();
  sum = cuda::reduce_lanes(per_warp[lane][warp], cuda::kWarpSize);
  if (lane == 0) {
    sums[warp] = static_cast<float>(sum);
  }
  __syncthreads();
  if (is_frame && cuda::thread_index() < kFrameParameters) {
    write_frame_gradient(inputs.tables, row, sums.data(), lane, gradients);
  } else if (!is_frame && cuda::thread_index() < kCameraParameters) {
    write_camera_gradient(inputs.tables, row, sums.data(), lane, gradients);
  }
}

}  // namespace

void apply_forward(const CudaContext& context, const ApplyInputs& inputs, void* out) {
  with_element_type(inputs.rgb.dtype, [&]<typename T>(T) {
    const cuda::BlockShape shape = ForwardStream<T>::block_shape(inputs);
    const Split split(inputs, ISP_WAVES * cuda::resident_blocks(camera_forward<T>, shape));
    cuda::launch(context, camera_forward<T>, split.blocks, shape, inputs, split, out);
  });
}

void apply_backward(const CudaContext& context, const ApplyInputs& inputs,
                    const ImageView& grad_out, const ApplyGradients& gradients) {
  with_element_type(inputs.rgb.dtype, [&]<typename T>(T) {
    const cuda::BlockShape shape = BackwardStream<T>::block_shape(inputs);
    const Split split(inputs, cuda::resident_blocks(camera_backward<T>, shape));
    auto* block_sums = context.scratch.array<GradientSums<float>>(split.blocks);
    cuda::launch(context, camera_backward<T>, split.blocks, shape, inputs, split, grad_out,
                 gradients, block_sums);
    if (gradients.wants_tables()) {
      cuda::launch(context, finish_camera_gradients, 2 * inputs.images(),
                   {kFinishWarps * cuda::kWarpSize}, inputs, split, block_sums, gradients.tables);
    }
  });
}

}  // namespace onepass::isp
