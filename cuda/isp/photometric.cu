// The photometric loss on the GPU: one kernel over the images and a small one to finish. A mask is
// counted first, because L1's gradient depends on how many pixels it keeps.
#include <algorithm>
#include <cstdint>

#include "block_team.cuh"
#include "isp/photometric_strip.cuh"
#include "launch.cuh"
#include "onepass/isp/photometric.h"
#include "onepass/isp/photometric_finish.h"
#include "pack.cuh"
#include "reduce.cuh"

namespace onepass::isp {
namespace {

constexpr int kCountBlocks = 256;
constexpr int kCountThreads = 512;
constexpr int kCountStretch = 768;
constexpr int kScaleThreads = 256;
constexpr int kPack = 4;

// How the images are cut into tiles, one for each block.
struct Tiling {
  Divider strips, bands;
  int rows;
  int64_t tiles;

  // Every band repeats the work of a halo, and a wave of blocks takes as long however few are in
  // it.
  static Tiling fastest(const PhotometricInputs& inputs, int64_t resident_blocks) {
    constexpr int64_t kMostRows = 2048;  // a thread's sums are float32
    constexpr int kMostWaves = 8;
    const int64_t strips = ceil_div(inputs.width, strip::kOwnColumns);
    const int64_t all_strips = inputs.images * strips;
    int64_t best_rows = 0;
    int64_t least_steps = INT64_MAX;
    for (int waves = 1; waves <= kMostWaves; ++waves) {
      const int64_t bands = std::max<int64_t>(waves * resident_blocks / all_strips, 1);
      const int64_t rows = std::min(ceil_div(inputs.height, bands), kMostRows);
      const int64_t steps = ceil_div(all_strips * ceil_div(inputs.height, rows), resident_blocks) *
                            (1 + ceil_div(rows + strip::kHalo, strip::kStep));
      if (steps < least_steps) {
        least_steps = steps;
        best_rows = rows;
      }
    }
    const int64_t bands = ceil_div(inputs.height, best_rows);
    return {Divider(strips), Divider(bands), narrow(best_rows), all_strips * bands};
  }

  __device__ strip::Place operator[](int64_t tile) const {
    const auto [all_bands, across] = strips.divide(tile);
    const auto [image, down] = bands.divide(all_bands);
    return {image, down * rows, across * strip::kOwnColumns, rows};
  }
};

// A warp takes a stretch of a row at a time.
__global__ void __launch_bounds__(kCountThreads, 2)
    count_kept_pixels(const __grid_constant__ StridedBytes<3> mask, Segments stretches,
                      Divider height, int64_t* counts) {
  constexpr int kWarps = kCountThreads / cuda::kWarpSize;
  int64_t kept = 0;
  for (int64_t index = cuda::block_index() * kWarps + cuda::warp_index(); index < stretches.count();
       index += int64_t{kCountBlocks} * kWarps) {
    const Segment stretch = stretches[index];
    const auto [image, row] = height.divide(stretch.line);
    strip::Column<const uint8_t> own(
        mask.data + mask.offset(image, row, stretch.start + cuda::lane_index()),
        cuda::kWarpSize * mask.strides[2]);
    const int count = (stretch.length - cuda::lane_index() + cuda::kWarpSize - 1) / cuda::kWarpSize;
    strip::Raw<kCountStretch / cuda::kWarpSize> bytes;
    own.advance<bytes.size()>((1U << count) - 1,
                              [&](int step, const uint8_t* byte) { bytes[step] = __ldg(byte); },
                              [&](int step) { bytes[step] = 0; });
    int in_stretch = 0;
#pragma unroll
    for (const uint32_t byte : bytes) {
      in_stretch += static_cast<int>(min(byte, 1U));
    }
    kept += in_stretch;
  }
  kept = cuda::reduce_block<kCountThreads>(kept);
  if (cuda::thread_index() == 0) {
    counts[cuda::block_index()] = kept;
  }
}

struct Counts {
  int64_t pixels, windows;
  const int64_t* kept;  // with a mask, the parts of the number that replaces `pixels`

  [[nodiscard]] __device__ int64_t kept_pixels() const {
    if (kept == nullptr) {
      return pixels;
    }
    const auto own = cuda::sum_terms<kCountBlocks / cuda::kWarpSize, int64_t>(
        cuda::lane_index(), kCountBlocks, cuda::kWarpSize,
        [&](int64_t block) { return kept[block]; });
    return cuda::reduce_lanes(own, cuda::kWarpSize);
  }
};

template <typename Formats, bool kWithGradient>
__global__ void __launch_bounds__(strip::kThreads, 1)
    photometric_tiles(const __grid_constant__ PhotometricInputs inputs,
                      const __grid_constant__ Tiling tiling, Counts counts, float* gradient,
                      LossShare* shares) {
  const float per_sample = share_of(counts.kept_pixels());
  const float per_window = share_of(counts.windows);
  const LossShare own = strip::walk<Formats, kWithGradient>(
      inputs, tiling[cuda::block_index()], inputs.weights.l1 * per_sample,
      inputs.weights.dissimilarity * per_window, gradient);
  const LossShare sums =
      cuda::reduce_block<strip::kThreads>(own, [](const LossShare& a, const LossShare& b) {
        return LossShare{a.l1 + b.l1, a.dissimilarity + b.dissimilarity};
      });
  if (cuda::thread_index() == 0) {
    shares[cuda::block_index()] = {sums.l1 * per_sample, sums.dissimilarity * per_window};
  }
}

template <typename T>
__global__ void __launch_bounds__(kScaleThreads)
    scale_gradient(const float* gradient, const float* upstream, T* out, int64_t size) {
  const int64_t pack = cuda::block_index() * kScaleThreads + cuda::thread_index();
  const float factor = *upstream;
  if (kPack * (pack + 1) <= size) {
    cuda::Floats<kPack> values = cuda::load_floats<kPack>(gradient + kPack * pack);
#pragma unroll
    for (float& value : values) {
      value *= factor;
    }
    reinterpret_cast<cuda::Pack<T, kPack>*>(out)[pack] = cuda::Pack<T, kPack>::from_floats(values);
    return;
  }
  for (int64_t index = kPack * pack; index < size; ++index) {
    cuda::store_pack(out + index, cuda::Floats<1>{gradient[index] * factor});
  }
}

template <typename Target>
auto float_kernel_for(const PhotometricInputs& inputs) {
  return inputs.mask.data != nullptr ? photometric_tiles<strip::FloatPred<Target, true>, true>
                                     : photometric_tiles<strip::FloatPred<Target, false>, true>;
}

auto kernel_for(const PhotometricInputs& inputs, bool with_gradient) {
  if (!with_gradient) {
    return photometric_tiles<strip::AnyFormats, false>;
  }
  if (inputs.pred.dtype != DType::kFloat32 || inputs.target.dtype != DType::kFloat32) {
    return photometric_tiles<strip::AnyFormats, true>;
  }
  return inputs.target.is_bytes ? float_kernel_for<uint8_t>(inputs)
                                : float_kernel_for<float>(inputs);
}

Counts count(const CudaContext& context, const PhotometricInputs& inputs) {
  int64_t* kept = nullptr;
  if (inputs.mask.data != nullptr) {
    kept = context.scratch.array<int64_t>(kCountBlocks);
    const Segments stretches(inputs.images * inputs.height, inputs.width, kCountStretch,
                             Segments::kUnlimited);
    cuda::launch(context, count_kept_pixels, kCountBlocks, {kCountThreads}, inputs.mask, stretches,
                 Divider(inputs.height), kept);
  }
  return {inputs.pixels(), inputs.windows(), kept};
}

}  // namespace

void photometric_forward(const CudaContext& context, const PhotometricInputs& inputs,
                         const AddedRegularizer& regularizer, const PhotometricResults& results) {
  FinishLoss finish{nullptr, 0, inputs.weights, regularizer, results};
  if (inputs.pixels() > 0) {
    constexpr cuda::BlockShape kShape{strip::kThreads, strip::Exchange::kBytes};
    // Cut as for the gradient either way, so that the loss has the same bits.
    const Tiling tiling =
        Tiling::fastest(inputs, cuda::resident_blocks(kernel_for(inputs, true), kShape));
    auto* shares = context.scratch.array<LossShare>(tiling.tiles);
    cuda::launch(context, kernel_for(inputs, results.gradient != nullptr), tiling.tiles, kShape,
                 inputs, tiling, count(context, inputs), results.gradient, shares);
    finish.shares = shares;
    finish.tiles = tiling.tiles;
  }
  run_teams(context, finish.tasks(), finish);
}

void photometric_backward(const CudaContext& context, const float* gradient, const float* upstream,
                          const FlatView<void>& grad_pred) {
  with_element_type(grad_pred.dtype, [&]<typename T>(T) {
    cuda::launch(context, scale_gradient<T>,
                 ceil_div(grad_pred.size, int64_t{kPack} * kScaleThreads), {kScaleThreads},
                 gradient, upstream, grad_pred.as<T>(), grad_pred.size);
  });
}

}  // namespace onepass::isp
