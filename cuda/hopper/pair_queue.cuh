// Tells every warp of a cluster which pair of tiles it takes on each of its turns.
#pragma once

#include <cutlass/arch/barrier.h>

#include <array>
#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>

#include "cluster.cuh"

namespace onepass::cuda::hopper {

inline constexpr int kClusterBlocks = 2;

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// It lives in shared memory. Nothing stops a turn from overwriting the one kTurns before it.
class PairQueue {
 public:
  static constexpr unsigned kTurns = 8;

  // By a thread for each slot, before the cluster's first barrier.
  __device__ void open(int slot) { Barrier::init(&has_landed_[slot], 1); }

  // By one thread of each block. Only the first block's `pair` counts.
  __device__ __forceinline__ void publish(unsigned turn, int pair) {
    uint64_t* has_landed = &has_landed_[turn % kTurns];
    Barrier::arrive_and_expect_tx(has_landed, sizeof(pair));
    if (rank_in_cluster() == 0) {
#pragma unroll
      for (int rank = 0; rank < kClusterBlocks; ++rank) {
        cute::store_shared_remote(pair, shared_address(&pairs_[turn % kTurns]),
                                  shared_address(has_landed), rank);
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ int wait_for(unsigned turn) const {
    Barrier::wait(&has_landed_[turn % kTurns], turn / kTurns % 2);
    return *static_cast<const volatile int*>(&pairs_[turn % kTurns]);
  }

 private:
  std::array<uint64_t, kTurns> has_landed_;
  std::array<int, kTurns> pairs_;
};

}  // namespace onepass::cuda::hopper
