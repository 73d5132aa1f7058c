// The camera model on the GPU: one kernel forward, and one backward plus a small one that turns
// the blocks' sums into the parameters' gradients.
#include <algorithm>
#include <array>
#include <type_traits>

#include "isp/tile_stream.cuh"
#include "launch.cuh"
#include "onepass/isp/apply.h"
#include "onepass/isp/bad_pixels.h"
#include "onepass/isp/image_constants.h"
#include "onepass/isp/inverse_math.h"
#include "onepass/isp/pixel_math.h"
#include "reduce.cuh"

namespace onepass::isp {
namespace {

// Measured on an H100. Forward is bound by memory, and does best as many short blocks. Backward is
// bound by instruction issue: its blocks stay resident so that the forty sums are reduced once, and
// it takes one pixel at a time, which leaves registers for a fourth block per multiprocessor.
constexpr int kForwardTilesPerWarp = 3;
constexpr int kForwardBlocks = 8;
constexpr int kBackwardBlocks = 4;
constexpr int kFinishWarps = 32;

// Only the direction that training runs is worth a second kernel for packed images.
template <typename Direction>
constexpr bool kSpecialises = std::is_same_v<Direction, ToPhoto>;

// The choice is made outside the loop over tiles, and known to be the whole warp's. That frees the
// registers in which backward keeps the image's constants.
template <typename Direction, typename Body>
__device__ void with_warps_pipeline(const ImageRows& rows, const Body& body) {
  with_pipeline<Direction>(cuda::uniform(rows.has_frame()), cuda::uniform(rows.has_camera()), body);
}

// Two warps share the work, while the first tiles are on their way.
template <typename Direction>
__device__ const ImageConstants& derive_constants(const ApplyInputs& inputs,
                                                  const ImageRows& rows) {
  __shared__ ImageConstants constants;
  if (cuda::thread_index() < 3 && rows.has_camera()) {
    constants.channels[cuda::thread_index()] =
        channel_constants(inputs.tables, rows.camera, cuda::thread_index());
  } else if (cuda::thread_index() == cuda::kWarpSize) {
    constants.frame = Direction::of_frame(inputs.tables, rows.frame);
  }
  __syncthreads();
  return constants;
}

template <typename Direction, typename T, bool kAllPacked>
__global__ void __launch_bounds__(kThreads, kForwardBlocks)
    camera_forward(const __grid_constant__ ApplyInputs inputs, const __grid_constant__ Split split,
                   void* out) {
  const auto [image, part] = split.parts.divide(cuda::block_index());
  TileStream<T, 1, kAllPacked> stream(inputs, split, image, part,
                                      {{{inputs.rgb, split.width, image}}}, out);
  const ImageRows rows(inputs, image);
  const ImageConstants& constants = derive_constants<Direction>(inputs, rows);
  with_warps_pipeline<Direction>(rows, [&](auto pipeline) {
    stream.transform([&](const auto& tile) {
      tile.template map<kLanePixels>(
          [&](const Rgb<float>& pixel, const Rgb<float>&, Position<float> at) {
            return pipeline.forward(constants, pixel, at);
          });
    });
  });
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

template <typename Direction, typename T, bool kAllPacked>
__global__ void __launch_bounds__(kThreads, kBackwardBlocks)
    camera_backward(const __grid_constant__ ApplyInputs inputs, const __grid_constant__ Split split,
                    const __grid_constant__ ImageView grad_out, ApplyGradients gradients,
                    GradientSums<float>* block_sums) {
  const auto [image, part] = split.parts.divide(cuda::block_index());
  TileStream<T, 2, kAllPacked> stream(
      inputs, split, image, part,
      {{{inputs.rgb, split.width, image}, {grad_out, split.width, image}}}, gradients.rgb);
  // The next kernel adds to only the rows that images use. Starting them here saves four memsets.
  if (gradients.wants_tables()) {
    gradients.start_tables(inputs, cuda::block_index() * kThreads + cuda::thread_index(),
                           int64_t{gridDim.x} * kThreads);
  }
  const float scale = gradients.scale();
  const ImageRows rows(inputs, image);
  const ImageConstants& constants = derive_constants<Direction>(inputs, rows);
  const int64_t earlier_pixels = image * split.pixels;
  const auto is_bad = [&](int64_t index, const Rgb<float>& pixel, const Rgb<float>& grad,
                          Position<float> at) {
    if (!is_bad_pixel<T>(pixel, grad, at)) {
      return false;
    }
    clear_gradient_if_unused<T>(inputs, earlier_pixels + index, grad, gradients.rgb);
    return true;
  };
  GradientSums<float> sums;
  // The two passes of bad_pixels.h share their code, which has to stay small and round alike.
#pragma unroll 1
  for (bool skips_bad_pixels = false;; skips_bad_pixels = true) {
    sums = {};
    with_warps_pipeline<Direction>(rows, [&](auto pipeline) {
      stream.transform([&](const auto& tile) {
        if (skips_bad_pixels) {
          tile.drop_if(is_bad);
        }
        tile.template map<1>(
            [&](const Rgb<float>& pixel, const Rgb<float>& grad, Position<float> at) {
              return pipeline.backward(constants, pixel, at, times(grad, scale), sums);
            });
      });
    });
    if (skips_bad_pixels || __all_sync(cuda::kWholeWarp, static_cast<int>(are_finite(sums))) != 0) {
      break;
    }
    stream.rewind();
  }
  include_gain(rows, constants, sums);
  store_block_sums(sums, block_sums[cuda::block_index()]);
}

__global__ void start_tables_alone(const __grid_constant__ ApplyInputs inputs,
                                   ApplyGradients gradients) {
  gradients.start_tables(inputs, cuda::thread_index(), kThreads);
}

__device__ bool is_first_to_use(const RowChoice& choice, int64_t image) {
  bool is_first = true;
  for (int64_t other = cuda::thread_index(); is_first && other < image; other += blockDim.x) {
    is_first = choice[other] != choice[image];
  }
  return __syncthreads_and(static_cast<int>(is_first)) != 0;
}

// Two blocks per image, for its frame and its camera. The first image to use a row sums for all
// that do, with a lane for each slot.
__global__ void __launch_bounds__(kFinishWarps* cuda::kWarpSize, 1)
    finish_camera_gradients(const __grid_constant__ ApplyInputs inputs, Split split,
                            const GradientSums<float>* block_sums, Tables<float> gradients) {
  __shared__ std::array<std::array<double, cuda::kWarpSize + 1>, kFinishWarps> per_warp;
  __shared__ std::array<float, cuda::kWarpSize> sums;
  const int lane = cuda::lane_index();
  const int warp = cuda::warp_index();
  const int64_t image = cuda::block_index() / 2;
  const bool is_frame = cuda::block_index() % 2 == 0;
  const RowChoice choice = is_frame ? inputs.frame : inputs.camera;
  const int64_t row = choice[image];
  if (row < 0 || !is_first_to_use(choice, image)) {
    return;
  }
  const int my_slot = std::min(lane + (is_frame ? 0 : slot::kFrameCount), slot::kCount - 1);
  const auto sum_over = [&](const auto& term) {
    constexpr int kBatch = 17;  // all of an H100's 528 blocks in one round trip
    return cuda::sum_terms<kBatch, double>(image * split.parts.divisor() + warp, split.blocks,
                                           kFinishWarps, term);
  };
  if (choice.per_image.data == nullptr || choice.per_image.stride == 0) {
    per_warp[warp][lane] = sum_over([&](int64_t block) { return block_sums[block][my_slot]; });
  } else {
    per_warp[warp][lane] = sum_over([&](int64_t block) {
      const float value = block_sums[block][my_slot];
      return choice[split.parts.divide(block).quotient] == row ? value : 0.0F;
    });
  }
  __syncthreads();
  const double sum = cuda::reduce_lanes(per_warp[lane][warp], cuda::kWarpSize);
  if (lane == 0) {
    sums[warp] = static_cast<float>(sum);
  }
  __syncthreads();
  if (is_frame && cuda::thread_index() < kFrameParameters) {
    add_frame_gradient(inputs.tables, row, sums.data(), lane, gradients);
  } else if (!is_frame && cuda::thread_index() < kCameraParameters) {
    add_camera_gradient(inputs.tables, row, sums.data(), lane, gradients);
  }
}

template <typename Direction>
void forward(const CudaContext& context, const ApplyInputs& inputs, void* out) {
  with_element_type(inputs.rgb.dtype, [&]<typename T>(T) {
    const auto kernel = is_all_packed(inputs, inputs.rgb, out)
                            ? camera_forward<Direction, T, kSpecialises<Direction>>
                            : camera_forward<Direction, T, false>;
    const cuda::BlockShape shape = TileStream<T, 1, true>::block_shape(inputs);
    const Split split = Split::in_runs(inputs, kForwardTilesPerWarp);
    cuda::launch(context, kernel, split.blocks, shape, inputs, split, out);
  });
}

template <typename Direction>
void backward(const CudaContext& context, const ApplyInputs& inputs, const ImageView& grad_out,
              const ApplyGradients& gradients) {
  if (inputs.images() * inputs.pixels() == 0) {
    cuda::launch(context, start_tables_alone, gradients.wants_tables() ? 1 : 0, {kThreads}, inputs,
                 gradients);
    return;
  }
  with_element_type(inputs.rgb.dtype, [&]<typename T>(T) {
    const auto kernel = is_all_packed(inputs, grad_out, gradients.rgb)
                            ? camera_backward<Direction, T, kSpecialises<Direction>>
                            : camera_backward<Direction, T, false>;
    const cuda::BlockShape shape = TileStream<T, 2, true>::block_shape(inputs);
    const Split split = Split::in_turns(inputs, cuda::resident_blocks(kernel, shape));
    auto* block_sums = context.scratch.array<GradientSums<float>>(split.blocks);
    cuda::launch(context, kernel, split.blocks, shape, inputs, split, grad_out, gradients,
                 block_sums);
    if (gradients.wants_tables()) {
      cuda::launch(context, finish_camera_gradients, 2 * inputs.images(),
                   {kFinishWarps * cuda::kWarpSize}, inputs, split, block_sums, gradients.tables);
    }
  });
}

}  // namespace

void apply_forward(const CudaContext& context, const ApplyInputs& inputs, void* out) {
  forward<ToPhoto>(context, inputs, out);
}

void apply_backward(const CudaContext& context, const ApplyInputs& inputs,
                    const ImageView& grad_out, const ApplyGradients& gradients) {
  backward<ToPhoto>(context, inputs, grad_out, gradients);
}

void invert_forward(const CudaContext& context, const ApplyInputs& inputs, void* out) {
  forward<ToRadiance>(context, inputs, out);
}

void invert_backward(const CudaContext& context, const ApplyInputs& inputs,
                     const ImageView& grad_out, const ApplyGradients& gradients) {
  backward<ToRadiance>(context, inputs, grad_out, gradients);
}

}  // namespace onepass::isp
