// find_target_logits: a warp takes one row's dot product.
#include "launch.cuh"
#include "onepass/losses/fused_head.h"
#include "pack.cuh"
#include "reduce.cuh"

namespace onepass::losses {
namespace {

constexpr int kWarps = 8;
constexpr int64_t kPerThread = 8;

template <typename T>
__global__ void __launch_bounds__(kWarps* cuda::kWarpSize)
    multiply_targets(const __grid_constant__ HeadTile tile, float* logits) {
  const int64_t row = cuda::block_index() * kWarps + cuda::warp_index();
  if (row >= tile.rows() || tile.labels.is_ignored(tile.tokens[row])) {
    return;
  }
  const int64_t column =
      target_or_stand_in(tile.labels.target(tile.tokens[row]), tile.first_class, tile.classes());
  const T* left = tile.input.as<T>() + row * tile.input.strides[0];
  const T* right = tile.weight.as<T>() + column * tile.weight.strides[0];
  const int64_t hidden = tile.input.sizes[1];
  const bool is_adjacent = tile.input.strides[1] == 1 && tile.weight.strides[1] == 1;
  const int64_t body = is_adjacent ? hidden / kPerThread * kPerThread : 0;
  float sum = 0;
#pragma unroll 4
  for (int64_t start = cuda::lane_index() * kPerThread; start < body;
       start += cuda::kWarpSize * kPerThread) {
    const auto lefts = cuda::load_floats<kPerThread>(left + start);
    const auto rights = cuda::load_floats<kPerThread>(right + start);
#pragma unroll
    for (int index = 0; index < kPerThread; ++index) {
      sum += lefts[index] * rights[index];
    }
  }
  for (int64_t index = body + cuda::lane_index(); index < hidden; index += cuda::kWarpSize) {
    sum += to_float(left[index * tile.input.strides[1]]) *
           to_float(right[index * tile.weight.strides[1]]);
  }
  sum = cuda::reduce_lanes(sum, cuda::kWarpSize);
  if (cuda::lane_index() == 0) {
    logits[row] =
        tile.bias != nullptr ? sum + to_float(static_cast<const T*>(tile.bias)[column]) : sum;
  }
}

}  // namespace

void find_target_logits(const CudaContext& context, const HeadTile& tile, float* logits) {
  cuda::launch(
      context,
      tile.input.dtype == DType::kBFloat16 ? multiply_targets<BFloat16> : multiply_targets<Float16>,
      ceil_div(tile.rows(), kWarps), {kWarps * cuda::kWarpSize}, tile, logits);
}

}  // namespace onepass::losses
