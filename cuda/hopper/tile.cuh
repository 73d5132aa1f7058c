// A tile of a product as its epilogue sees it: in the registers of four warps.
//
// The tile has two halves of 64 rows. In each, a thread holds two rows, and of those two adjacent
// columns in every eight. So four neighbouring lanes, a *quad*, share four rows. Each lane *owns*
// one of them: it loads what the quad needs to know about that row, and stores the row's results.
#pragma once

#include <array>
#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "cluster.cuh"
#include "launch.cuh"
#include "pack.cuh"
#include "reduce.cuh"
#include "tensor_map.cuh"

namespace onepass::cuda::hopper {

inline constexpr int kTileRows = 128;
inline constexpr int kTileColumns = 192;
inline constexpr int kHalfRows = kTileRows / 2;
inline constexpr int kWarpRows = 16;  // in a half
inline constexpr int kQuad = 4;
inline constexpr int kTileBoxes = kTileColumns / kBoxColumns;
inline constexpr int kBoxValues = kWarpRows * kBoxColumns / kWarpSize;

// A thread's values in 64 columns of a half.
using Box = Floats<kBoxValues>;
using HalfTile = std::array<Box, kTileBoxes>;
using Accumulators = std::array<HalfTile, 2>;
using RoundedBox = Pack<BFloat16, kBoxValues>;
// One for each of a thread's two rows.
using Pair = Floats<2>;

// Which of its thread's two rows a value is in, and how far past that thread's first column.
__device__ constexpr int row_of(int index) { return index / 2 % 2; }
__device__ constexpr int offset_of(int index) { return index / 4 * 8 + index % 2; }

// Calls `visit(value, row, offset)`. After inlining, the last two are constants.
template <typename Visit>
__device__ __forceinline__ void for_each_value(Box& values, const Visit& visit) {
#pragma unroll
  for (int index = 0; index < kBoxValues; ++index) {
    visit(values[index], row_of(index), offset_of(index));
  }
}

// Moves a tile's boxes in turn into the same registers, so that an epilogue can be a loop.
// Unrolled, it outgrows the instruction cache, and takes longer than a narrow head's product.
class Boxes {
 public:
  __device__ __forceinline__ explicit Boxes(Accumulators& sums) : sums_(sums) {}

  // Calls `visit(values, box)` for each box of a half. The halves must come in order.
  template <typename Visit>
  __device__ __forceinline__ void for_each(int half, const Visit& visit) {
#pragma unroll 1
    for (int box = 0; box < kTileBoxes; ++box) {
      visit(sums_[0][0], box);
      fetch<1>(half * kTileBoxes + box + 1);
    }
  }

 private:
  template <int kBox>
  __device__ __forceinline__ void fetch(int wanted) {
    if (wanted == kBox) {
#pragma unroll
      for (int index = 0; index < kBoxValues; ++index) {
        // As assembly, or the branches would become a choice among five for every value.
        asm volatile("mov.f32 %0, %1;"
                     : "=f"(sums_[0][0][index])
                     : "f"(sums_[kBox / kTileBoxes][kBox % kTileBoxes][index]));
      }
    } else if constexpr (kBox + 1 < 2 * kTileBoxes) {
      fetch<kBox + 1>(wanted);
    }
  }

  Accumulators& sums_;
};

// A tile leaves few registers free. The compiler would fill them with whatever it can work out from
// the lane before a loop, so this hides from it that the lane is always the same.
__device__ inline int fresh_lane() {
  int lane = 0;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < kWarpSize);
  return lane;
}

// Likewise this warp's number in the block.
__device__ inline unsigned fresh_warp() {
  unsigned thread = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread / kWarpSize;
}

// Where a tile starts in the product.
struct Place {
  int row, column;
  int warp;  // this one, among the four

  [[nodiscard]] __device__ int first_row_of_warp(int half) const {
    return row + half * kHalfRows + warp * kWarpRows;
  }
  [[nodiscard]] __device__ int owned_row() const {
    const int lane = fresh_lane();
    return first_row_of_warp(lane % kQuad / 2) + lane % 2 * 8 + lane / kQuad;
  }
};

// This thread's first column in a box.
__device__ inline int column_of_thread() { return fresh_lane() % kQuad * 2; }

__device__ inline bool owns_row_of(int half) { return fresh_lane() % kQuad / 2 == half; }

// The owners' values for this thread's two rows of a half.
template <typename T>
__device__ __forceinline__ std::array<T, 2> from_owners(const T& own, int half) {
  using Words = std::array<uint32_t, sizeof(T) / 4>;
  const auto words = std::bit_cast<Words>(own);
  std::array<Words, 2> found;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
#pragma unroll
    for (size_t word = 0; word < words.size(); ++word) {
      found[row][word] = __shfl_sync(kWholeWarp, words[word], 2 * half + row, kQuad);
    }
  }
  return {std::bit_cast<T>(found[0]), std::bit_cast<T>(found[1])};
}

// Combines each of a half's rows over the quad, and gives the result to its owner.
template <typename Combine = Add>
__device__ __forceinline__ void give_to_owners(const Pair& parts, int half, float& own,
                                               Combine combine = {}) {
  const int lane = fresh_lane();
  // Copies, since a choice between two elements would put the array in memory.
  const auto [first, second] = parts;
  const bool is_second = lane % 2 != 0;
  float total =
      combine(select(is_second, second, first), exchange(select(is_second, first, second), 1));
  total = combine(total, exchange(total, 2));
  own = lane % kQuad / 2 == half ? total : own;
}

struct Larger {
  __device__ float operator()(float a, float b) const { return at_least(a, b); }
};

// In two chains a row, since a lone warp has nothing else to hide a result's latency behind.
template <typename Combine = Add>
__device__ __forceinline__ Pair reduce_rows(const Box& values, Combine combine = {}) {
  Floats<4> chains{values[0], values[1], values[2], values[3]};
#pragma unroll
  for (int index = 4; index < kBoxValues; ++index) {
    chains[index % 4] = combine(chains[index % 4], values[index]);
  }
  return {combine(chains[0], chains[1]), combine(chains[2], chains[3])};
}

template <typename Combine = Add>
__device__ __forceinline__ void accumulate(Pair& totals, const Pair& parts, Combine combine = {}) {
  totals = {combine(totals[0], parts[0]), combine(totals[1], parts[1])};
}

// Stores a warp's part of a tile through shared memory of its own, so warps never wait for each
// other. A box is on its way while the next is being computed.
class BoxWriter {
 public:
  static constexpr int kBytes = kWarpRows * kBoxColumns * int{sizeof(BFloat16)};

  __device__ BoxWriter(const CUtensorMap* map, uint8_t* staging) : map_(map), staging_(staging) {}

  // At that row and column of the result.
  __device__ __forceinline__ void write(const RoundedBox& rounded, int row, int column) const {
    wait();
    const int lane = fresh_lane();
#pragma unroll
    for (int step = 0; step < kBoxValues / 8; ++step) {
      const int swizzled = (2 * step + lane / kWarpRows) ^ (lane % 8);
      auto* line = reinterpret_cast<cute::uint128_t*>(staging_) + ptrdiff_t{8} * (lane % kWarpRows);
      const uint32_t* words = &rounded.words[size_t{4} * step];
      cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3], line[swizzled]);
    }
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync() != 0) {
      // The result is far larger than the cache, and should not push the operands out of it.
      asm volatile(
          "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint"
          " [%0, {%2, %3}], [%1], %4;" ::"l"(map_),
          "r"(shared_address(staging_)), "r"(column), "r"(row),
          "l"(cute::TMA::CacheHintSm90::EVICT_FIRST)
          : "memory");
      cute::tma_store_arrive();
    }
  }

  // Until the last box has left shared memory.
  __device__ __forceinline__ static void wait() {
    cute::tma_store_wait<0>();
    __syncwarp();
  }

 private:
  const CUtensorMap* map_;
  uint8_t* staging_;
};

}  // namespace onepass::cuda::hopper
