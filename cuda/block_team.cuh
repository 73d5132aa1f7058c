// A block of threads as the team of core/team.h.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "launch.cuh"
#include "onepass/core/team.h"
#include "reduce.cuh"

namespace onepass {
namespace cuda {

// Such work is bound by latency, so each thread starts many loads before it adds any.
template <int kThreads>
class BlockTeam {
 public:
  template <typename Body>
  __device__ void for_each(int64_t count, const Body& body) const {
#pragma unroll 1
    for (int64_t index = thread_index(); index < count; index += kThreads) {
      body(index);
    }
    __syncthreads();
  }

  template <typename Test, typename Body>
  __device__ void for_each_chosen(int64_t count, const Test& is_chosen, const Body& body) const {
    __shared__ std::array<int, kThreads / kWarpSize> per_warp;
    int64_t done = 0;
#pragma unroll 1
    for (int64_t first = 0; first < count; first += kThreads) {
      const int64_t index = first + thread_index();
      const bool is_mine_chosen = index < count && is_chosen(index);
      const unsigned chosen = __ballot_sync(kWholeWarp, is_mine_chosen);
      if (lane_index() == 0) {
        per_warp[warp_index()] = __popc(chosen);
      }
      __syncthreads();
      const int in_warp = lane_index() < kThreads / kWarpSize ? per_warp[lane_index()] : 0;
      const int before = reduce_lanes(lane_index() < warp_index() ? in_warp : 0, kWarpSize);
      if (is_mine_chosen) {
        body(index, done + before + __popc(chosen & ((1U << lane_index()) - 1)));
      }
      done += reduce_lanes(in_warp, kWarpSize);
      __syncthreads();
    }
  }

  template <typename Term>
  [[nodiscard]] __device__ auto sum(int64_t count, const Term& term) const {
    using Sum = decltype(term(count));
    __shared__ Sum shared;
    const Sum mine =
        reduce_block<kThreads>(sum_terms<4, Sum>(thread_index(), count, kThreads, term));
    if (thread_index() == 0) {
      shared = mine;
    }
    __syncthreads();
    const Sum total = shared;
    __syncthreads();
    return total;
  }

  __device__ void prefetch(const float* values, int count) const {
    constexpr int kLine = 32;
#pragma unroll 1
    for (int index = thread_index() * kLine; index < count; index += kThreads * kLine) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(values + index));
    }
  }

  template <int kRows, int kColumns, typename Term, typename Store>
  __device__ void sum_rows(const Term& term, const Store& store) const {
    static_assert(kRows <= kThreads);
    constexpr int kLanes = std::min<int>(std::bit_floor<unsigned>(kThreads / kRows), kWarpSize);
    const int row = thread_index() / kLanes;
    const int lane = thread_index() % kLanes;
    std::array<float, ceil_div(kColumns, kLanes)> terms{};
#pragma unroll
    for (int step = 0; step < static_cast<int>(terms.size()); ++step) {
      if (row < kRows && step * kLanes + lane < kColumns) {
        terms[step] = term(row, step * kLanes + lane);
      }
    }
    float sum = 0;
#pragma unroll
    for (const float value : terms) {
      sum += value;
    }
    sum = reduce_lanes(sum, kLanes);
    if (row < kRows && lane == 0) {
      store(row, sum);
    }
    __syncthreads();
  }

  template <int kColumns, int kBatch = 8, typename Term, typename Store>
  __device__ void sum_columns(int64_t rows, const Term& term, const Store& store) const {
    static_assert(kColumns <= kThreads);
    constexpr int kSlices = kThreads / kColumns;
    const int slice = thread_index() / kColumns;
    const int column = thread_index() % kColumns;
    double* sums = shared_sums();
    if (slice < kSlices) {
      sums[thread_index()] = sum_terms<kBatch, double>(
          slice, rows, kSlices, [&](int64_t row) -> float { return term(row, column); });
    }
    __syncthreads();
    constexpr int kLanes = std::min<int>(std::bit_floor<unsigned>(kSlices), kWarpSize);
    const int own_column = thread_index() / kLanes;
    const int lane = thread_index() % kLanes;
    double sum = 0;
    for (int index = lane; own_column < kColumns && index < kSlices; index += kLanes) {
      sum += sums[index * kColumns + own_column];
    }
    sum = reduce_lanes(sum, kLanes);
    if (own_column < kColumns && lane == 0) {
      store(own_column, static_cast<float>(sum));
    }
    __syncthreads();
  }

 private:
  __device__ static double* shared_sums() {
    __shared__ std::array<double, kThreads> sums;
    return sums.data();
  }
};

template <typename Step>
__global__ void __launch_bounds__(Step::kThreads, 1) team_step(const __grid_constant__ Step step) {
  step(BlockTeam<Step::kThreads>{}, block_index());
}

}  // namespace cuda

template <typename Step>
void run_teams(const CudaContext& context, int64_t tasks, const Step& step) {
  cuda::launch(context, cuda::team_step<Step>, tasks, {Step::kThreads}, step);
}

}  // namespace onepass
