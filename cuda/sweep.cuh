// How a team of threads walks a run of adjacent elements at full bandwidth, whatever its length
// and alignment.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "launch.cuh"
#include "pack.cuh"

namespace onepass::cuda {

struct Team {
  int size;
  int rank;
};

template <typename T>
inline constexpr int kPackElements = kWidestAccess / sizeof(T);

// Packs start where `anchor` is aligned. The few elements before and after them are the edges.
template <typename T>
struct PackedRun {
  int head, packs, edges;

  __device__ PackedRun(const T* anchor, int length, Team team) {
    // A large team starts on a cache line, so that each warp's access covers whole lines.
    const unsigned alignment = team.size > kWarpSize ? 128 : kWidestAccess;
    const auto address = static_cast<unsigned>(reinterpret_cast<uintptr_t>(anchor));
    head = std::min(length, static_cast<int>(((0U - address) & (alignment - 1)) / sizeof(T)));
    packs = (length - head) / kPackElements<T>;
    edges = length - packs * kPackElements<T>;
  }

  [[nodiscard]] __device__ int pack_offset(int pack) const {
    return head + pack * kPackElements<T>;
  }
  [[nodiscard]] __device__ int edge_offset(int edge) const {
    return edge < head ? edge : edge + packs * kPackElements<T>;
  }
};

// Calls `visit(offset, Floats<N>)` for every element of `source`, with N a whole pack or 1.
// `anchor + offset` is aligned for each pack, so `visit` can store there; it may be `source`.
// Each thread has `kDepth` loads in flight before it uses the first.
template <int kDepth, typename T, typename Visit>
__device__ void sweep(const T* source, const T* anchor, int length, Team team, const Visit& visit) {
  using Wide = Pack<T, kPackElements<T>>;
  const PackedRun<T> run(anchor, length, team);
  // Loaded now and used last, so that the edges cost no round trip to memory of their own.
  const T first_edge = team.rank < run.edges ? source[run.edge_offset(team.rank)] : T{};

  if (source == anchor || is_aligned_for<Wide>(source + run.head)) {
    const Wide* packs = reinterpret_cast<const Wide*>(source + run.head);
#pragma unroll 1
    for (int first = team.rank; first < run.packs; first += kDepth * team.size) {
      std::array<Wide, kDepth> loaded;
#pragma unroll
      for (int step = 0; step < kDepth; ++step) {
        if (const int pack = first + step * team.size; pack < run.packs) {
          loaded[step] = packs[pack];
        }
      }
#pragma unroll
      for (int step = 0; step < kDepth; ++step) {
        if (const int pack = first + step * team.size; pack < run.packs) {
          visit(run.pack_offset(pack), loaded[step].to_floats());
        }
      }
    }
  } else {
#pragma unroll 1
    for (int pack = team.rank; pack < run.packs; pack += team.size) {
      const int offset = run.pack_offset(pack);
      visit(offset, load_floats<kPackElements<T>>(source + offset));
    }
  }

#pragma unroll 1
  for (int edge = team.rank; edge < run.edges; edge += team.size) {
    const int offset = run.edge_offset(edge);
    visit(offset, Floats<1>{to_float(edge == team.rank ? first_edge : source[offset])});
  }
}

template <typename T>
__device__ void fill_with_zeros(T* target, int length, Team team) {
  const PackedRun<T> run(target, length, team);
#pragma unroll 1
  for (int pack = team.rank; pack < run.packs; pack += team.size) {
    store_pack(target + run.pack_offset(pack), Floats<kPackElements<T>>{});
  }
#pragma unroll 1
  for (int edge = team.rank; edge < run.edges; edge += team.size) {
    target[run.edge_offset(edge)] = T{};
  }
}

}  // namespace onepass::cuda
