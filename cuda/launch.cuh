// The launch helper: the only place where a kernel is started.
//
// Work is a 64-bit count of blocks, on the caller's stream. A kernel either gives each block one
// segment or stays resident and loops, with a grid sized by resident_blocks.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <tuple>

#include "onepass/core/context.h"
#include "onepass/core/error.h"
#include "onepass/core/index.h"

namespace onepass::cuda {

inline constexpr int kWarpSize = 32;

struct BlockShape {
  int threads;
  int shared_bytes = 0;  // dynamic; with the static part, at most the 64 KiB that every GPU has
  // Blocks that run together and share that memory, or 0. Ask can_run_cluster or
  // resident_clusters first; they also lift the limit above.
  int cluster_blocks = 0;
};

inline void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) {
    // Cleared, or torch's next check would report it against its own kernel.
    static_cast<void>(cudaGetLastError());
    fail(action, " failed: ", cudaGetErrorString(status),
         status == cudaErrorNoKernelImageForDevice
             ? ". Rebuild onepass with this GPU's architecture in TORCH_CUDA_ARCH_LIST."
             : "");
  }
}

// A kernel gets 48 KiB of shared memory without asking. This leaves room for its static part.
inline constexpr int kPlainSharedBytes = 32 << 10;

inline int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "finding the current GPU");
  return device;
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()), "querying the GPU");
  return value;
}

// All that the device has, since launches of one kernel may differ in what they use.
template <typename... Params>
void allow_large_shared_memory(void (*kernel)(Params...)) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "querying a kernel");
  const int bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) -
                    static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "asking for shared memory");
}

// `cluster` must outlive the result.
inline cudaLaunchConfig_t configure(int64_t blocks, BlockShape block,
                                    cudaLaunchAttribute& cluster) {
  cudaLaunchConfig_t config{};
  // A grid holds 2^31 blocks, which is terabytes of segments. More is an error, never a wrap.
  config.gridDim = dim3(narrow(blocks));
  config.blockDim = dim3(block.threads);
  config.dynamicSmemBytes = block.shared_bytes;
  if (block.cluster_blocks > 0) {
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(block.cluster_blocks), 1, 1};
    config.attrs = &cluster;
    config.numAttrs = 1;
  }
  return config;
}

// Every GPU with clusters has room for this many blocks in one. An H100 has room for twice as many.
inline constexpr int kPortableClusterBlocks = 8;

// Clusters need a GPU from Hopper on, and code that was compiled for one.
template <typename... Params>
bool can_run_cluster(void (*kernel)(Params...), BlockShape block) {
  thread_local std::map<std::tuple<int, decltype(kernel), int, int, int>, bool> known;
  const std::tuple key{current_device(), kernel, block.threads, block.shared_bytes,
                       block.cluster_blocks};
  if (const auto entry = known.find(key); entry != known.end()) {
    return entry->second;
  }
  int largest = 0;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "querying a kernel");
  const bool fits = block.shared_bytes + static_cast<int>(attributes.sharedSizeBytes) <=
                    device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  if (attributes.ptxVersion >= 90 && device_attribute(cudaDevAttrClusterLaunch) != 0 && fits) {
    allow_large_shared_memory(kernel);
    if (block.cluster_blocks > kPortableClusterBlocks) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
            "asking for a large cluster");
    }
    cudaLaunchAttribute cluster{};
    const cudaLaunchConfig_t config = configure(block.cluster_blocks, block, cluster);
    check(cudaOccupancyMaxPotentialClusterSize(&largest, kernel, &config), "sizing a cluster");
  }
  return known[key] = largest >= block.cluster_blocks;
}

// How many clusters of this kernel the device runs at once.
template <typename... Params>
int64_t resident_clusters(void (*kernel)(Params...), BlockShape block) {
  thread_local std::map<std::tuple<int, decltype(kernel), int, int, int>, int> known;
  int& clusters =
      known[{current_device(), kernel, block.threads, block.shared_bytes, block.cluster_blocks}];
  if (clusters == 0) {
    allow_large_shared_memory(kernel);
    cudaLaunchAttribute cluster{};
    const cudaLaunchConfig_t config = configure(block.cluster_blocks, block, cluster);
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config), "sizing a kernel's grid");
  }
  return std::max(clusters, 1);
}

// How many blocks of this kernel the device runs at once.
template <typename... Params>
int64_t resident_blocks(void (*kernel)(Params...), BlockShape block) {
  // Remembered, because small steps are bound by the host.
  thread_local std::map<std::tuple<int, decltype(kernel), int, int>, int64_t> known;
  int64_t& blocks = known[{current_device(), kernel, block.threads, block.shared_bytes}];
  if (blocks > 0) {
    return blocks;
  }
  if (block.shared_bytes > kPlainSharedBytes) {
    allow_large_shared_memory(kernel);
  }
  int per_multiprocessor = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_multiprocessor, kernel, block.threads,
                                                      block.shared_bytes),
        "sizing a kernel's grid");
  blocks =
      int64_t{std::max(per_multiprocessor, 1)} * device_attribute(cudaDevAttrMultiProcessorCount);
  return blocks;
}

template <typename... Params, typename... Args>
void launch(const CudaContext& context, void (*kernel)(Params...), int64_t blocks, BlockShape block,
            const Args&... args) {
  static_assert((sizeof(Params) + ... + 0) <= 32764, "no GPU takes more parameters");
  if (blocks == 0) {
    return;
  }
  if (block.shared_bytes > kPlainSharedBytes && block.cluster_blocks == 0) {
    resident_blocks(kernel, block);  // which asks for it, once
  }
  cudaLaunchAttribute cluster{};
  cudaLaunchConfig_t config = configure(blocks, block, cluster);
  config.stream = context.stream;
  check(cudaLaunchKernelEx(&config, kernel, args...), "launching a kernel");
}

// 64-bit, so that whatever is multiplied by it is too.
__device__ inline int64_t block_index() { return blockIdx.x; }
__device__ inline int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ inline int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

inline constexpr unsigned kWholeWarp = 0xFFFFFFFFU;

// For a value that all lanes share. Once the compiler knows that, it keeps what follows from the
// value in the warp's own registers, and branches on it without tracking divergence.
template <typename T>
__device__ T uniform(T value) {
  return static_cast<T>(__shfl_sync(kWholeWarp, value, 0));
}

}  // namespace onepass::cuda
