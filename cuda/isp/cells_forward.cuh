// The kernel that reads the image for the controller. A block sums one run of cells.
#pragma once

#include <array>
#include <cstdint>

#include "launch.cuh"
#include "onepass/isp/cell_math.h"
#include "onepass/isp/controller_steps.h"
#include "reduce.cuh"

namespace onepass::isp {

// A thread takes two cells at once, so that each weight read from shared memory serves both.
struct CellPair {
  float first, second;

  CellPair() = default;
  ONEPASS_INLINE CellPair(float both) : first(both), second(both) {}
  ONEPASS_INLINE CellPair(float first, float second) : first(first), second(second) {}

  ONEPASS_INLINE friend CellPair operator+(CellPair a, CellPair b) {
    return {a.first + b.first, a.second + b.second};
  }
  ONEPASS_INLINE friend CellPair operator*(CellPair a, float b) {
    return {a.first * b, a.second * b};
  }
  ONEPASS_INLINE friend CellPair at_least(CellPair a, CellPair b) {
    return {onepass::at_least(a.first, b.first), onepass::at_least(a.second, b.second)};
  }
};

inline constexpr int kCellWarps = 4;
inline constexpr int kCellThreads = kCellWarps * cuda::kWarpSize;
inline constexpr int64_t kCellStep = int64_t{2} * kCellThreads;
static_assert(kCellThreads == CellWeights::kCopies);

template <typename T>
__global__ void __launch_bounds__(kCellThreads, 4)
    sum_cells(const __grid_constant__ ImageView rgb, const __grid_constant__ CellGrid grid,
              const __grid_constant__ ControllerChoice controllers, CellSums* run_sums) {
  __shared__ CellWeights weights;
  __shared__ std::array<CellSums, kCellWarps> per_warp;
  const CellRun run = grid[cuda::block_index()];
  weights.copy_part(controllers[run.image], cuda::thread_index());
  __syncthreads();

  CellSums sums{};
#pragma unroll 1
  for (int64_t cell = run.first + cuda::thread_index(); cell < run.end; cell += kCellStep) {
    const bool has_second = cell + kCellThreads < run.end;
    auto first = grid.load<T>(rgb, run, cell);
    auto second = grid.load<T>(rgb, run, has_second ? cell + kCellThreads : cell);
    clear_bad_values(first);
    clear_bad_values(second);
    std::array<CellPair, kCellValues> values;
#pragma unroll
    for (int value = 0; value < kCellValues; ++value) {
      values[value] = {first[value], second[value]};
    }
    std::array<CellPair, kPooledChannels> pooled;
#pragma unroll
    for (int channel = 0; channel < kPooledChannels; ++channel) {
      pooled[channel] = pooled_channel(weights.pixel[channel], values);
    }
#pragma unroll
    for (int channel = 0; channel < kCellChannels; ++channel) {
      const CellPair value = at_least(cell_channel(weights.cell[channel], pooled), 0.0F);
      sums[channel] += has_second ? value.first + value.second : value.first;
    }
    // Otherwise the compiler hoists all 608 weights out of the loop, and spills them.
    asm volatile("" ::: "memory");
  }

  cuda::store_warp_sums(sums, per_warp[cuda::warp_index()].data());
  __syncthreads();
  if (cuda::thread_index() < kCellChannels) {
    float total = 0;
#pragma unroll
    for (const CellSums& warp : per_warp) {
      total += warp[cuda::thread_index()];
    }
    run_sums[cuda::block_index()][cuda::thread_index()] = total;
  }
}

}  // namespace onepass::isp
