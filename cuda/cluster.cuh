// Transfers into shared memory that run by themselves, from global memory or from another block of
// the cluster. They need Hopper: see can_run_cluster.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

// Where a fetch lands. For sm_120, a destination that could be another block's compiles to a call
// into the driver, which is reported to set aside gigabytes for it. Toolkits before 12.8 lack the
// narrower form, and that GPU too.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define ONEPASS_FETCH_SPACE "shared::cta"
#else
#define ONEPASS_FETCH_SPACE "shared::cluster"
#endif

namespace onepass::cuda {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline int rank_in_cluster() {
  int rank = 0;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ inline int64_t cluster_index() {
  uint32_t index = 0;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

// Every thread announces that its block's Arrivals are open, and waits for all before any `send`.
// Unlike a full cluster barrier, this does not wait for earlier writes to memory.
__device__ inline void announce_to_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
__device__ inline void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Starts to bring memory into the L2 cache. The address and the size must be multiples of 16.
__device__ inline void prefetch(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
}

// Counts bytes as they land in this block's shared memory, where it lives too. It is used once.
class Arrival {
 public:
  // By one thread, with a barrier before any other uses it.
  __device__ void open(int bytes) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1;"
        "fence.mbarrier_init.release.cluster;"
        "fence.proxy.async.shared::cta;"
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Both addresses and the size must be multiples of 16.
  __device__ void fetch(void* shared, const void* global, int bytes) {
    asm volatile(
        "cp.async.bulk." ONEPASS_FETCH_SPACE
        ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared_address(shared)),
        "l"(global), "r"(bytes), "r"(shared_address(this))
        : "memory");
  }

  // The same for memory that will not be read again soon, which the cache then drops first.
  __device__ void fetch_once(void* shared, const void* global, int bytes) {
    asm volatile(
        "{ .reg .b64 policy;"
        "createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        "cp.async.bulk." ONEPASS_FETCH_SPACE
        ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], policy; }" ::"r"(
            shared_address(shared)),
        "l"(global), "r"(bytes), "r"(shared_address(this))
        : "memory");
  }

  // Stores `value` in some block's copy of `place`, and counts it on that block's Arrival. The
  // cluster must have two blocks or more.
  template <typename T>
  __device__ void send(int rank, T* place, const T& value) {
    const auto packs = std::bit_cast<std::array<uint4, sizeof(T) / sizeof(uint4)>>(value);
    uint32_t address = in_block(rank, place);
#pragma unroll
    for (const uint4& pack : packs) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
          " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(address),
          "r"(pack.x), "r"(pack.y), "r"(pack.z), "r"(pack.w), "r"(in_block(rank, this))
          : "memory");
      address += sizeof(uint4);
    }
  }

  __device__ void wait() const {
    // NOLINTNEXTLINE(bugprone-infinite-loop): the assembly sets it
    for (uint32_t is_done = 0; is_done == 0;) {
      asm volatile(
          "{ .reg .pred done;"
          "mbarrier.try_wait.parity.shared::cta.b64 done, [%1], 0;"
          "selp.u32 %0, 1, 0, done; }"
          : "=r"(is_done)
          : "r"(shared_address(this))
          : "memory");
    }
  }

 private:
  __device__ static uint32_t in_block(int rank, const void* own) {
    uint32_t address = 0;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(own)), "r"(rank));
    return address;
  }

  [[maybe_unused]] uint64_t state_;
};

}  // namespace onepass::cuda
