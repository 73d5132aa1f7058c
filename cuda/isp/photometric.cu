// The photometric loss on the GPU: one kernel over the images and a small one to finish. A mask is
// surveyed first, because the gradient depends on how much it keeps.
#include <algorithm>
#include <array>
#include <cstdint>

#include "block_team.cuh"
#include "isp/photometric_strip.cuh"
#include "launch.cuh"
#include "onepass/isp/mask_survey.h"
#include "onepass/isp/photometric.h"
#include "onepass/isp/photometric_finish.h"
#include "pack.cuh"
#include "reduce.cuh"

namespace onepass::isp {
namespace {

constexpr int kSurveyBlocks = 256;
constexpr int kSurveyThreads = 512;
constexpr int kSurveyColumns = cuda::kWarpSize - 2 * kWindowReach;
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

// A warp takes a patch. Each lane blurs one column downwards, and those that have all their
// neighbours in the warp blur across.
__global__ void __launch_bounds__(kSurveyThreads, 2)
    survey_mask(const __grid_constant__ MaskSurvey survey, Counted* parts) {
  constexpr int kWarps = kSurveyThreads / cuda::kWarpSize;
  __shared__ std::array<float, 1U << kWindowSide> kept_weights;
  for (unsigned rows = threadIdx.x; rows < kept_weights.size(); rows += kSurveyThreads) {
    kept_weights[rows] = kept_weight(rows);
  }
  __syncthreads();

  const int lane = cuda::lane_index();
  Counted own{};
#pragma unroll 1
  for (int64_t index = cuda::block_index() * kWarps + cuda::warp_index(); index < survey.patches();
       index += int64_t{kSurveyBlocks} * kWarps) {
    const MaskSurvey::Patch patch = survey.patch(index);
    const int64_t column = patch.left - kWindowReach + lane;
    const uint32_t kept = survey.kept_rows(patch, column);
    std::array<float, MaskSurvey::kRows> shares{};
#pragma unroll
    for (int row = 0; row < MaskSurvey::kRows; ++row) {
      const float down = kept_weights[(kept >> row) % kept_weights.size()];
#pragma unroll
      for (int tap = 0; tap < kWindowSide; ++tap) {
        const int neighbour = lane + tap - kWindowReach;
        shares[row] +=
            window_weight(tap) *
            (tap == kWindowReach ? down : __shfl_sync(cuda::kWholeWarp, down, neighbour));
      }
    }
    if (lane >= kWindowReach && lane < kWindowReach + kSurveyColumns) {
      own = own + survey.finish(patch, column, kept, shares);
    }
  }
  own = cuda::reduce_block<kSurveyThreads>(own);
  if (cuda::thread_index() == 0) {
    parts[cuda::block_index()] = own;
  }
}

// How much of the images the loss covers.
struct Coverage {
  Counted all;
  const Counted* kept_parts;  // with a mask, their sum replaces `all`
  WindowBoosts boosts;

  [[nodiscard]] __device__ Counted counted() const {
    if (kept_parts == nullptr) {
      return all;
    }
    const auto own = cuda::sum_terms<kSurveyBlocks / cuda::kWarpSize, Counted>(
        cuda::lane_index(), kSurveyBlocks, cuda::kWarpSize,
        [&](int64_t block) { return kept_parts[block]; });
    return cuda::reduce_lanes(own, cuda::kWarpSize);
  }
};

template <typename Formats, bool kWithGradient>
__global__ void __launch_bounds__(strip::kThreads, 1)
    photometric_tiles(const __grid_constant__ PhotometricInputs inputs,
                      const __grid_constant__ Tiling tiling,
                      const __grid_constant__ Coverage coverage, float* gradient,
                      LossShare* shares) {
  const Counted counted = coverage.counted();
  const float per_sample = share_of(counted.pixels);
  const float per_window = share_of(counted.windows);
  const PhotometricWeights weights = inputs.weights.resolved();
  const LossShare own = strip::walk<Formats, kWithGradient>(
      inputs, coverage.boosts, tiling[cuda::block_index()], weights.l1 * per_sample,
      weights.dissimilarity * per_window, gradient);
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

Coverage find_coverage(const CudaContext& context, const PhotometricInputs& inputs) {
  const Counted all{inputs.pixels(), inputs.windows()};
  if (inputs.mask.data == nullptr) {
    return {all, nullptr, {}};
  }
  const MaskSurvey survey(inputs, kSurveyColumns, context.scratch);
  auto* parts = context.scratch.array<Counted>(kSurveyBlocks);
  cuda::launch(context, survey_mask, kSurveyBlocks, {kSurveyThreads}, survey, parts);
  return {all, parts, survey.boosts()};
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
                 inputs, tiling, find_coverage(context, inputs), results.gradient, shares);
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
