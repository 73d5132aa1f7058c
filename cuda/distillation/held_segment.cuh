// A segment of a row, or of a pair of rows, in a block's shared memory as float32.
#pragma once

#include "cluster.cuh"
#include "lanes.cuh"
#include "launch.cuh"
#include "onepass/distillation/rows.h"
#include "reduce.cuh"

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
#define ONEPASS_HAS_CLUSTERS 1
#else
#define ONEPASS_HAS_CLUSTERS 0
#endif

namespace onepass::losses {

template <typename T>
using HeldPack = cuda::Pack<T, cuda::ThreadLanes::kCount>;

// What a block's first thread finds out about one side's logits.
struct SegmentSource {
  const void* start;
  int fetched;  // the values that come by a transfer that runs by itself
};

// Brings those that were not fetched, and fills up the last pack. Few calls need it, and inlined it
// would crowd the others' code out of the cache.
template <int kThreads>
__device__ __noinline__ void load_the_rest(SegmentSource source, DType dtype, int length,
                                           float absent, float* held) {
  constexpr int kCount = cuda::ThreadLanes::kCount;
  __builtin_assume(__isShared(held));
  with_element_type(dtype, [&]<typename T>(T) {
    const auto* logits = static_cast<const T*>(source.start);
    __builtin_assume(__isGlobal(logits));
    const int packed = cuda::is_aligned_for<HeldPack<T>>(logits) ? length / kCount * kCount : 0;
#pragma unroll 4
    for (int offset = source.fetched + cuda::thread_index() * kCount; offset < packed;
         offset += kThreads * kCount) {
      const HeldPack<T> pack = *reinterpret_cast<const HeldPack<T>*>(logits + offset);
      cuda::store_pack(held + offset, pack.to_floats());
    }
    const int padded = (length + kCount - 1) / kCount * kCount;
#pragma unroll 8
    for (int offset = packed + cuda::thread_index(); offset < padded; offset += kThreads) {
      held[offset] = offset < length ? to_float(logits[offset]) : absent;
    }
  });
}

// The share of rows.h is a warp's part of it. A thread always visits the same values, so passes
// need no barrier between them.
template <int kSides, int kThreads>
class HeldSegment {
 public:
  using V = cuda::ThreadLanes;
  const Segment segment;

  // Each side has room for `capacity` values, a multiple of four. The whole block must call it.
  __device__ HeldSegment(const RowTile& tile, Segment segment, int capacity)
      : segment(segment), tile_(tile), capacity_(capacity) {
    Places& places = shared_places();
    if (cuda::thread_index() == 0) {
      start_transfers(places);
    }
    __syncthreads();
    bool has_loaded = false;
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      if (const SegmentSource source = places.sources[side]; source.fetched < segment.length) {
        load_the_rest<kThreads>(source, logits(side).dtype, segment.length, levels(side).absent(),
                                held(side));
        has_loaded = true;
      }
    }
    if (has_loaded) {
      __syncthreads();
    }
    if (ONEPASS_HAS_CLUSTERS) {
      places.arrival.wait();
    }
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      convert_to_levels(*this, static_cast<Side>(side), levels(side));
    }
  }

  // Starts the same classes of another row on their way from memory. One thread calls it.
  __device__ void prefetch(int64_t line) const {
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      if (const auto [start, count] = source_of(side, line); count > 0) {
        cuda::prefetch(start, count * int{sizeof(float)});
      }
    }
  }

  template <typename Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
    for_each_below(segment.length, body);
  }

  [[nodiscard]] __device__ V load(Side side, int offset) const {
    const HeldPack<float> pack = *reinterpret_cast<const HeldPack<float>*>(held(side) + offset);
    return V(pack.to_floats());
  }
  __device__ void store(Side side, int offset, const V& values) const {
    cuda::store_pack(held(side) + offset, values.raw);
  }

  [[nodiscard]] __device__ static float largest(const V& values) {
    const auto [a, b, c, d] = values.raw;
    return cuda::largest_in_warp(fmaxf(fmaxf(a, b), fmaxf(c, d)));  // a NaN is in the sums too
  }
  [[nodiscard]] __device__ static float total(const V& values) {
    const auto [a, b, c, d] = values.raw;
    return cuda::reduce_lanes((a + b) + (c + d), cuda::kWarpSize);
  }

  template <typename ValuesAt>
  __device__ __forceinline__ void write(const ValuesAt& values_at) const {
    with_element_type(tile_.gradient.dtype, [&]<typename T>(T) { write_as<T>(values_at); });
  }

  template <typename T, typename ValuesAt>
  __device__ __forceinline__ void write_as(const ValuesAt& values_at) const {
    const int written = tile_.written(segment);
    T* out = static_cast<T*>(shared_places().gradient);
    __builtin_assume(__isGlobal(out));
    if (written % V::kCount == 0 && cuda::is_aligned_for<HeldPack<T>>(out)) [[likely]] {
      for_each_below(written,
                     [&](int offset) { cuda::store_pack(out + offset, values_at(offset).raw); });
      return;
    }
    for_each_below(written, [&](int offset) {
      const V values = values_at(offset);
#pragma unroll
      for (int index = 0; index < V::kCount; ++index) {
        if (offset + index < written) {
          cuda::store_pack(out + offset + index, cuda::Floats<1>{values.raw[index]});
        }
      }
    });
  }

 private:
  struct Places {
    std::array<SegmentSource, kSides> sources;
    void* gradient;
    cuda::Arrival arrival;
  };

  __device__ static Places& shared_places() {
    __shared__ Places places;
    return places;
  }

  template <typename Body>
  __device__ __forceinline__ static void for_each_below(int end, const Body& body) {
#pragma unroll 1
    for (int offset = cuda::thread_index() * V::kCount; offset < end;
         offset += kThreads * V::kCount) {
      body(offset);
    }
  }

  [[nodiscard]] __device__ float* held(int side) const {
    extern __shared__ __align__(128) float held_levels[];
    return held_levels + (side == kStudent ? 0 : capacity_);
  }
  [[nodiscard]] __device__ const RowsView<const void>& logits(int side) const {
    return side == kStudent ? tile_.student : tile_.teacher;
  }
  [[nodiscard]] __device__ const Levels& levels(int side) const {
    return side == kStudent ? tile_.student_levels : tile_.teacher_levels;
  }

  template <typename Data>
  [[nodiscard]] __device__ Data* start_in(const RowsView<Data>& rows, int64_t line) const {
    return rows.template as<char>() + (rows.offsets[line] + segment.start) * size_of(rows.dtype);
  }

  [[nodiscard]] __device__ SegmentSource source_of(int side, int64_t line) const {
    const void* start = start_in(logits(side), line);
    const bool can_fetch = ONEPASS_HAS_CLUSTERS && logits(side).dtype == DType::kFloat32 &&
                           cuda::is_aligned_for<HeldPack<float>>(start);
    return {start, can_fetch ? segment.length / V::kCount * V::kCount : 0};
  }

  __device__ void start_transfers(Places& places) const {
    std::array<SegmentSource, kSides> sources;
    int fetched = 0;
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      sources[side] = source_of(side, segment.line);
      fetched += sources[side].fetched;
    }
    if (ONEPASS_HAS_CLUSTERS) {
      places.arrival.open(fetched * int{sizeof(float)});
#pragma unroll
      for (int side = 0; side < kSides; ++side) {
        if (const auto [start, count] = sources[side]; count > 0) {
          places.arrival.fetch_once(held(side), start, count * int{sizeof(float)});
        }
      }
    }
    places.sources = sources;
    places.gradient = tile_.written(segment) > 0 ? start_in(tile_.gradient, segment.line) : nullptr;
  }

  const RowTile& tile_;
  int capacity_;
};

}  // namespace onepass::losses
