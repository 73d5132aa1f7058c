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

// The share of rows.h is a warp's part of it. A thread always visits the same values, so passes
// need no barrier between them.
template <int kSides, int kThreads>
class HeldSegment {
 public:
  using V = cuda::ThreadLanes;
  const Segment segment;

  // Each side has room for `capacity` values, a multiple of four. The whole block must call it.
  __device__ HeldSegment(const RowTile& tile, Segment segment, int capacity)
      : segment(segment), tile_(tile), capacity_(capacity), written_(tile.written(segment)) {
    __shared__ cuda::Arrival arrival;
    const int of_student = fetched_from(tile.student);
    const int of_teacher = kSides == 2 ? fetched_from(tile.teacher) : 0;
    if (ONEPASS_HAS_CLUSTERS && cuda::thread_index() == 0) {
      arrival.open((of_student + of_teacher) * int{sizeof(float)});
      if (of_student > 0) {
        arrival.fetch(held(kStudent), start<float>(tile.student), of_student * int{sizeof(float)});
      }
      if (of_teacher > 0) {
        arrival.fetch(held(kTeacher), start<float>(tile.teacher), of_teacher * int{sizeof(float)});
      }
    }
    load_the_rest(kStudent, tile.student, of_student, tile.student_levels.absent());
    if constexpr (kSides == 2) {
      load_the_rest(kTeacher, tile.teacher, of_teacher, tile.teacher_levels.absent());
    }
    __syncthreads();
    if (ONEPASS_HAS_CLUSTERS) {
      arrival.wait();
    }
    convert_to_levels(*this, kStudent, tile.student_levels);
    if constexpr (kSides == 2) {
      convert_to_levels(*this, kTeacher, tile.teacher_levels);
    }
  }

  template <typename Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
#pragma unroll 2
    for (int offset = cuda::thread_index() * V::kCount; offset < segment.length;
         offset += kThreads * V::kCount) {
      body(offset);
    }
  }

  [[nodiscard]] __device__ V load(Side side, int offset) const {
    return V(Wide<float>(*reinterpret_cast<const Wide<float>*>(held(side) + offset)).to_floats());
  }
  __device__ void store(Side side, int offset, const V& values) const {
    cuda::store_pack(held(side) + offset, values.raw);
  }

  [[nodiscard]] __device__ static float largest(const V& values) {
    const auto larger = [](float a, float b) { return fmaxf(a, b); };  // a NaN is in the sums too
    const auto [a, b, c, d] = values.raw;
    return cuda::reduce_lanes(larger(larger(a, b), larger(c, d)), cuda::kWarpSize, larger);
  }
  [[nodiscard]] __device__ static float total(const V& values) {
    const auto [a, b, c, d] = values.raw;
    return cuda::reduce_lanes((a + b) + (c + d), cuda::kWarpSize);
  }

  // Before any call to write.
  __device__ void find_gradient() {
    first_written_ = tile_.gradient.offsets[segment.line] + segment.start;
  }

  __device__ void write(int offset, const V& values) const {
    with_element_type(tile_.gradient.dtype, [&]<typename T>(T) {
      T* out = tile_.gradient.as<T>() + first_written_ + offset;
      __builtin_assume(__isGlobal(out));
      if (offset + V::kCount <= written_ && cuda::is_aligned_for<Wide<T>>(out)) [[likely]] {
        cuda::store_pack(out, values.raw);
        return;
      }
#pragma unroll
      for (int index = 0; index < V::kCount; ++index) {
        if (offset + index < written_) {
          cuda::store_pack(out + index, cuda::Floats<1>{values.raw[index]});
        }
      }
    });
  }

 private:
  template <typename T>
  using Wide = cuda::Pack<T, V::kCount>;

  [[nodiscard]] __device__ float* held(Side side) const {
    extern __shared__ __align__(128) float held_levels[];
    return held_levels + (side == kStudent ? 0 : capacity_);
  }

  template <typename T>
  [[nodiscard]] __device__ const T* start(const RowsView<const void>& logits) const {
    return logits.row<T>(segment.line) + segment.start;
  }

  // How many values can come by a transfer that runs by itself.
  [[nodiscard]] __device__ int fetched_from(const RowsView<const void>& logits) const {
    const bool can_fetch = ONEPASS_HAS_CLUSTERS && logits.dtype == DType::kFloat32 &&
                           cuda::is_aligned_for<Wide<float>>(start<float>(logits));
    return can_fetch ? segment.length / V::kCount * V::kCount : 0;
  }

  __device__ void load_the_rest(Side side, const RowsView<const void>& logits, int fetched,
                                float absent) const {
    if (fetched == segment.length) {
      return;
    }
    with_element_type(logits.dtype, [&]<typename T>(T) {
      const T* source = start<T>(logits);
      __builtin_assume(__isGlobal(source));
      const int packed =
          cuda::is_aligned_for<Wide<T>>(source) ? segment.length / V::kCount * V::kCount : 0;
#pragma unroll 4
      for (int offset = fetched + cuda::thread_index() * V::kCount; offset < packed;
           offset += kThreads * V::kCount) {
        cuda::store_pack(held(side) + offset,
                         Wide<T>(*reinterpret_cast<const Wide<T>*>(source + offset)).to_floats());
      }
      const int padded = (segment.length + V::kCount - 1) / V::kCount * V::kCount;
#pragma unroll 8
      for (int offset = packed + cuda::thread_index(); offset < padded; offset += kThreads) {
        held(side)[offset] = offset < segment.length ? to_float(source[offset]) : absent;
      }
    });
  }

  const RowTile& tile_;
  int capacity_, written_;
  int64_t first_written_ = 0;
};

}  // namespace onepass::losses
