// A chunk's step when its state is partly in bytes. A thread takes eight adjacent elements, and
// four threads agree on their block's scales by shuffles.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "launch.cuh"
#include "onepass/multi_tensor/packed_math.h"
#include "pack.cuh"

namespace onepass::multi_tensor {

// With `kIsWhole`, the elements all exist, and are aligned for one access.
template <bool kIsWhole>
struct QuarterBlock {
  using Value = float;
  using Bits = uint32_t;
  static constexpr int kCount = Dither::kRun;
  using Values = cuda::Floats<kCount>;
  using Words = std::array<uint32_t, kCount>;

  unsigned first, end;

  [[nodiscard]] __device__ uint32_t run(uint32_t start, int /*own*/) const {
    return (start + first) / kCount;
  }
  __device__ static uint32_t place(int own) { return own; }

  template <typename T>
  __device__ Values load(const T* source) const {
    if constexpr (kIsWhole) {
      using Pack = cuda::Pack<T, kCount>;
      return Pack(*reinterpret_cast<const Pack*>(source + first)).to_floats();
    } else {
      Values values;
#pragma unroll
      for (int own = 0; own < kCount; ++own) {
        values[own] = to_float(has(own) ? (source + first)[own] : T{});
      }
      return values;
    }
  }
  template <typename T>
  __device__ void store(T* target, const Values& values) const {
    if constexpr (kIsWhole) {
      cuda::store_pack(target + first, values);
    } else {
#pragma unroll
      for (int own = 0; own < kCount; ++own) {
        if (has(own)) {
          cuda::store_pack(target + first + own, cuda::Floats<1>{values[own]});
        }
      }
    }
  }

  __device__ Words load_bytes(const void* source) const {
    const uint8_t* bytes = static_cast<const uint8_t*>(source) + first;
    Words words;
    if constexpr (kIsWhole) {
      const uint2 pack = *reinterpret_cast<const uint2*>(bytes);
#pragma unroll
      for (int own = 0; own < kCount; ++own) {
        words[own] = __byte_perm(own < 4 ? pack.x : pack.y, 0, 0x444 + (own % 4 << 12));
      }
    } else {
#pragma unroll
      for (int own = 0; own < kCount; ++own) {
        words[own] = has(own) ? uint32_t{bytes[own]} << 24 : 0;
      }
    }
    return words;
  }
  __device__ void store_bytes(void* target, const Words& words) const {
    uint8_t* bytes = static_cast<uint8_t*>(target) + first;
    if constexpr (kIsWhole) {
      const auto four_tops = [&](int from) {
        return __byte_perm(__byte_perm(words[from], words[from + 1], 0x73),
                           __byte_perm(words[from + 2], words[from + 3], 0x73), 0x5410);
      };
      *reinterpret_cast<uint2*>(bytes) = {four_tops(0), four_tops(4)};
    } else {
#pragma unroll
      for (int own = 0; own < kCount; ++own) {
        if (has(own)) {
          bytes[own] = static_cast<uint8_t>(words[own] >> 24);
        }
      }
    }
  }

  __device__ uint32_t load_scale(const uint8_t* scales) const {
    return has(0) ? scales[first / kBlockElements] : 0;
  }
  __device__ void store_scale(uint8_t* scales, uint32_t scale) const {
    __syncwarp();  // all four threads have read the old one
    if (first % kBlockElements == 0 && has(0)) {
      scales[first / kBlockElements] = static_cast<uint8_t>(scale);
    }
  }

  __device__ static uint32_t largest_lane(uint32_t bits) { return bits; }
  __device__ static uint32_t largest_in_block(uint32_t largest) {
#pragma unroll
    for (int apart = 1; apart < kBlockElements / kCount; apart *= 2) {
      largest = larger(largest, __shfl_xor_sync(cuda::kWholeWarp, largest, apart));
    }
    return largest;
  }

 private:
  [[nodiscard]] __device__ bool has(int own) const { return kIsWhole || first + own < end; }
};

template <int kScales>
__device__ void copy_scales(const PackedChunk& from, const PackedChunk& to) {
  const auto length = static_cast<unsigned>(from.parameter.size);
#pragma unroll 1
  for (unsigned block = threadIdx.x; block * kBlockElements < length; block += blockDim.x) {
    std::array<uint8_t, kMostMoments> scales{};
#pragma unroll
    for (int moment = 0; moment != kScales; ++moment) {
      scales[moment] = from.scales[moment][block];
    }
#pragma unroll
    for (int moment = 0; moment != kScales; ++moment) {
      to.scales[moment][block] = scales[moment];
    }
  }
}

// The chunk with its scales copied to shared memory. A warp's own are 8 bytes, and four warps that
// each write their part of one 32-byte sector of global memory slow an H100's update by 27%.
template <int kScales>
__device__ PackedChunk stage_scales(const PackedChunk& chunk) {
  __shared__ uint8_t scales[kMostMoments][kChunkElements / kBlockElements];
  PackedChunk staged = chunk;
#pragma unroll
  for (int moment = 0; moment != kScales; ++moment) {
    staged.scales[moment] = scales[moment];
  }
  copy_scales<kScales>(chunk, staged);
  return staged;
}

template <typename T, typename Update>
__device__ void advance_packed_chunk(const PackedChunk& chunk, const PackedStep<Update>& step) {
  constexpr unsigned kCount = QuarterBlock<true>::kCount;
  constexpr unsigned kWarpElements = kCount * cuda::kWarpSize;
  bool is_aligned = cuda::is_aligned_for<uint4>(chunk.parameter.data) &&
                    cuda::is_aligned_for<uint4>(chunk.gradient);
#pragma unroll
  for (int state = 0; state < Update::kStates; ++state) {
    is_aligned = is_aligned && cuda::is_aligned_for<uint4>(chunk.states[state]);
  }
  // Both loops end at a whole warp's elements, since every lane must reach the shuffles.
  const auto length = static_cast<unsigned>(chunk.parameter.size);
  const unsigned whole = is_aligned ? length / kWarpElements * kWarpElements : 0;
  const unsigned padded = (length + kWarpElements - 1) / kWarpElements * kWarpElements;
  unsigned first = cuda::thread_index() * kCount;
#pragma unroll 1
  for (; first < whole; first += blockDim.x * kCount) {
    step.template advance<T>(chunk, QuarterBlock<true>{first, length});
  }
#pragma unroll 1
  for (; first < padded; first += blockDim.x * kCount) {
    step.template advance<T>(chunk, QuarterBlock<false>{first, length});
  }
}

}  // namespace onepass::multi_tensor
