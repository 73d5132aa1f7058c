// Reductions in a fixed order. No kernel adds floats atomically, so results repeat bit for bit.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "launch.cuh"
#include "onepass/core/scalar_math.h"

namespace onepass::cuda {

struct Add {
  template <typename T>
  __device__ T operator()(const T& a, const T& b) const {
    return a + b;
  }
};

template <typename T>
__device__ T exchange(const T& value, int distance) {
  auto words = std::bit_cast<std::array<uint32_t, sizeof(T) / 4>>(value);
#pragma unroll
  for (uint32_t& word : words) {
    word = __shfl_xor_sync(kWholeWarp, word, distance);
  }
  return std::bit_cast<T>(words);
}

template <typename T>
__device__ T from_first_lane(const T& value) {
  auto words = std::bit_cast<std::array<uint32_t, sizeof(T) / 4>>(value);
#pragma unroll
  for (uint32_t& word : words) {
    word = __shfl_sync(kWholeWarp, word, 0);
  }
  return std::bit_cast<T>(words);
}

// Over each `width` neighbouring lanes, a power of two. The whole warp must call it.
template <typename T, typename Combine = Add>
__device__ T reduce_lanes(T value, int width, Combine combine = {}) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance < width) {
      value = combine(value, exchange(value, distance));
    }
  }
  return value;
}

// The largest of a warp's values. A NaN may be passed over.
__device__ inline float largest_in_warp(float value) {
#if __CUDA_ARCH__ >= 800
  // One instruction does it for integers. This orders floats as they do, and is its own inverse.
  const auto ordered = [](int bits) { return bits ^ ((bits >> 31) & 0x7fffffff); };
  return __int_as_float(ordered(__reduce_max_sync(kWholeWarp, ordered(__float_as_int(value)))));
#else
  return reduce_lanes(value, kWarpSize, [](float a, float b) { return fmaxf(a, b); });
#endif
}

// Thread 0 gets the result. The whole block must call it, and only once.
template <int kThreads, typename T, typename Combine = Add>
__device__ T reduce_block(T value, Combine combine = {}) {
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ T per_warp[kWarps];
  value = reduce_lanes(value, kWarpSize, combine);
  if (lane_index() == 0) {
    per_warp[warp_index()] = value;
  }
  __syncthreads();
  if constexpr (std::has_single_bit(unsigned{kWarps})) {
    return warp_index() == 0 ? reduce_lanes(per_warp[lane_index() % kWarps], kWarps, combine)
                             : value;
  } else {
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      value = combine(value, per_warp[warp]);
    }
    return value;
  }
}

// The sum of term(index) for index = first, first + step, ... below `end`. A batch of terms is
// loaded before any is added: the small kernels that call this are bound by latency alone.
template <int kBatch, typename Sum, typename Term>
__device__ Sum sum_terms(int64_t first, int64_t end, int step, const Term& term) {
  Sum sum{};
#pragma unroll 1
  for (; first < end; first += int64_t{kBatch} * step) {
    std::array<decltype(term(first)), kBatch> terms{};
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      if (first + int64_t{index} * step < end) {
        terms[index] = term(first + int64_t{index} * step);
      }
    }
#pragma unroll
    for (const auto& value : terms) {
      sum = sum + value;
    }
  }
  return sum;
}

// Thread 0 gets the sum of an array.
template <int kThreads, typename T>
__device__ T sum_array(const T* values, int64_t count) {
  return reduce_block<kThreads>(sum_terms<128 / sizeof(T), T>(
      thread_index(), count, kThreads, [&](int64_t index) { return values[index]; }));
}

// Sums many values over a warp and stores the sums. Lanes swap halves of their arrays while they
// can, which takes about one shuffle per value where reduce_lanes takes five.
template <size_t kCount, int kWidth = kWarpSize>
__device__ void store_warp_sums(const std::array<float, kCount>& values, float* sums) {
  if constexpr (kCount % 2 == 0 && kWidth > 1) {
    constexpr size_t kHalf = kCount / 2;
    const bool is_upper = (lane_index() & (kWidth / 2)) != 0;
    std::array<float, kHalf> kept;
#pragma unroll
    for (size_t index = 0; index < kHalf; ++index) {
      const float low = values[index];
      const float high = values[kHalf + index];
      kept[index] = select(is_upper, high, low) + exchange(select(is_upper, low, high), kWidth / 2);
    }
    store_warp_sums<kHalf, kWidth / 2>(kept, is_upper ? sums + kHalf : sums);
  } else {
#pragma unroll
    for (size_t index = 0; index < kCount; ++index) {
      const float sum = reduce_lanes(values[index], kWidth);
      if (lane_index() % kWidth == 0) {
        sums[index] = sum;
      }
    }
  }
}

}  // namespace onepass::cuda
