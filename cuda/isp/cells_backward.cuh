// The kernel that reads the image again for the gradients of the controller's first two layers.
//
// There are 608 sums, too many for one thread. So sixteen lanes share a cell, and each keeps the
// weights and the sums of one pooled channel in registers. All cells of a bin have the same
// upstream gradient, so a cell adds to a sum or does not, and the products wait until the end.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "block_team.cuh"
#include "isp/cells_forward.cuh"
#include "launch.cuh"
#include "onepass/isp/cell_math.h"
#include "onepass/isp/controller_steps.h"
#include "reduce.cuh"

namespace onepass::isp {

// Aligned for 16-byte reads. Seven of those make an odd stride, which avoids bank conflicts.
struct alignas(16) StagedCell {
  std::array<float, kCellValues + 1> values;
};

struct alignas(16) PooledCell {
  std::array<float, kPooledChannels> values;
};

class ChannelLane {
 public:
  __device__ ChannelLane(const CellWeights& weights, const CellSums& deltas)
      : pixel_weights_(weights.pixel[channel()]) {
#pragma unroll
    for (int input = 0; input <= kPooledChannels; ++input) {
      cell_weights_[0][input] = weights.cell[channel()][input];
      cell_weights_[1][input] = weights.cell[kPooledChannels + channel()][input];
    }
#pragma unroll
    for (int output = 0; output < kCellChannels; ++output) {
      grad_through_[output] = weights.cell[output][channel()] * deltas[output];
    }
  }

  __device__ static int channel() { return cuda::lane_index() % kPooledChannels; }
  __device__ static int half() { return cuda::lane_index() / kPooledChannels; }

  // The whole warp calls this, with a cell for each half.
  __device__ void add(const StagedCell& staged, bool is_real, PooledCell& exchange) {
    const StagedCell cell = staged;
    float largest = pixel_response(pixel_weights_, cell.values, 0);
    int winner = 0;
#pragma unroll
    for (int pixel = 1; pixel < kCellPixels; ++pixel) {
      const float response = pixel_response(pixel_weights_, cell.values, pixel);
      winner = response > largest ? 3 * pixel : winner;
      largest = at_least(largest, response);
    }
    const float pooled = at_least(largest + pixel_weights_[3], 0.0F);
    exchange.values[channel()] = pooled;
    __syncwarp();

    const PooledCell all_pooled = exchange;
    const std::array outputs{cell_channel(cell_weights_[0], all_pooled.values),
                             cell_channel(cell_weights_[1], all_pooled.values)};
    const float threshold = is_real ? 0.0F : kInfinity;
    std::array<uint32_t, 2> votes;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const bool is_active = outputs[row] > threshold;
      votes[row] = __ballot_sync(cuda::kWholeWarp, static_cast<int>(is_active));
      active_cells_[row] += is_active ? 1.0F : 0.0F;
    }
    const uint32_t active = __byte_perm(votes[0], votes[1], half() == 0 ? 0x5410 : 0x7632);

    float grad = 0;
#pragma unroll
    for (int output = 0; output < kCellChannels; ++output) {
      if ((active & (1U << output)) != 0) {
        grad += grad_through_[output];
        pooled_sums_[output] += pooled;
      }
    }
    grad = relu_gradient(pooled, grad);
#pragma unroll
    for (int c = 0; c < 3; ++c) {
      pixel_sums_[c] += grad * staged.values[winner + c];
    }
    pixel_sums_[3] += grad;
  }

  // The whole warp calls this too.
  __device__ void store(const CellSums& deltas, CellGradients& target) const {
    const auto store_both_halves = [](float& place, float sum) {
      sum += cuda::exchange(sum, kPooledChannels);
      if (half() == 0) {
        place = sum;
      }
    };
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      store_both_halves(target.pixel[channel()][column], pixel_sums_[column]);
    }
#pragma unroll
    for (int output = 0; output < kCellChannels; ++output) {
      store_both_halves(target.cell[output][channel()], pooled_sums_[output] * deltas[output]);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int output = row * kPooledChannels + channel();
      store_both_halves(target.cell[output][kPooledChannels], active_cells_[row] * deltas[output]);
    }
  }

 private:
  std::array<float, 4> pixel_weights_;
  // A lane also decides whether two of the second layer's channels pass their ReLU.
  std::array<std::array<float, kPooledChannels + 1>, 2> cell_weights_;
  std::array<float, kCellChannels> grad_through_;

  std::array<float, 4> pixel_sums_{};
  std::array<float, kCellChannels> pooled_sums_{};
  std::array<float, 2> active_cells_{};
};

template <typename T>
__global__ void __launch_bounds__(kCellThreads, 3)
    sum_cell_gradients(const __grid_constant__ ImageView rgb, const __grid_constant__ CellGrid grid,
                       const __grid_constant__ ControllerChoice controllers, const Deltas* deltas,
                       CellGradients* run_gradients) {
  __shared__ CellWeights weights;
  __shared__ CellSums cell_deltas;
  __shared__ std::array<std::array<StagedCell, cuda::kWarpSize>, kCellWarps> staged;
  // Two for each half of a warp, used in turn, so that one barrier a cell is enough.
  __shared__ std::array<std::array<PooledCell, 4>, kCellWarps> exchange;
  __shared__ std::array<CellGradients, kCellWarps> per_warp;
  const int warp = cuda::warp_index();
  const CellRun run = grid[cuda::block_index()];
  weights.copy_part(controllers[run.image], cuda::thread_index());
  find_cell_deltas(cuda::BlockTeam<kCellThreads>{}, controllers[run.image], deltas[run.image], grid,
                   run.bin, cell_deltas);

  ChannelLane lane(weights, cell_deltas);
#pragma unroll 1
  for (int64_t first = run.first + int64_t{warp} * cuda::kWarpSize; first < run.end;
       first += kCellThreads) {
    const auto count = static_cast<int>(std::min(run.end - first, int64_t{cuda::kWarpSize}));
    auto values = grid.load<T>(rgb, run, first + std::min(cuda::lane_index(), count - 1));
    clear_bad_values(values);
    StagedCell own{};
#pragma unroll
    for (int value = 0; value < kCellValues; ++value) {
      own.values[value] = values[value];
    }
    __syncwarp();  // the last cells have been read
    staged[warp][cuda::lane_index()] = own;
    __syncwarp();
#pragma unroll 1
    for (int pair = 0; pair < count; pair += 2) {
      const int cell = pair + ChannelLane::half();
      lane.add(staged[warp][cell], cell < count, exchange[warp][cell & 3]);
    }
  }

  lane.store(cell_deltas, per_warp[warp]);
  __syncthreads();
  constexpr int kSums = sizeof(CellGradients) / sizeof(float);
  for (int index = cuda::thread_index(); index < kSums; index += kCellThreads) {
    float total = 0;
#pragma unroll
    for (const CellGradients& sums : per_warp) {
      total += reinterpret_cast<const float*>(&sums)[index];
    }
    reinterpret_cast<float*>(run_gradients + cuda::block_index())[index] = total;
  }
}

}  // namespace onepass::isp
