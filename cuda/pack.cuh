// Several adjacent elements moved by one instruction, and their conversion to and from float.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "onepass/core/dtype.h"

namespace onepass::cuda {

inline constexpr int kWidestAccess = 16;

template <size_t kCount>
using Floats = std::array<float, kCount>;

template <typename T, size_t kCount>
struct alignas(sizeof(T) * kCount < kWidestAccess ? sizeof(T) * kCount : kWidestAccess) Pack {
  // Whole words where possible, or the compiler splits a wide load into one per element.
  using Word = std::conditional_t<sizeof(T) * kCount % 4 == 0, uint32_t, uint16_t>;
  std::array<Word, sizeof(T) * kCount / sizeof(Word)> words;

  [[nodiscard]] __device__ Floats<kCount> to_floats() const {
    Floats<kCount> values;
    if constexpr (std::is_same_v<T, BFloat16> && kCount > 1) {
#pragma unroll
      for (size_t pair = 0; pair < kCount / 2; ++pair) {
        values[2 * pair] = __uint_as_float(words[pair] << 16);
        values[2 * pair + 1] = __uint_as_float(words[pair] & 0xFFFF0000U);
      }
    } else {
      const auto elements = std::bit_cast<std::array<T, kCount>>(words);
#pragma unroll
      for (size_t index = 0; index < kCount; ++index) {
        values[index] = to_float(elements[index]);
      }
    }
    return values;
  }

  // The largest element or the smallest, passing over NaN. Halves are compared in pairs.
  template <bool kLargest>
  [[nodiscard]] __device__ float extreme() const {
    if constexpr (sizeof(T) == 2 && kCount > 2) {
      using Pair = std::conditional_t<std::is_same_v<T, BFloat16>, __nv_bfloat162, __half2>;
      using Bits = std::conditional_t<std::is_same_v<T, BFloat16>, __nv_bfloat162_raw, __half2_raw>;
      Pair best = std::bit_cast<Bits>(words[0]);
#pragma unroll
      for (size_t pair = 1; pair < kCount / 2; ++pair) {
        const Pair next = std::bit_cast<Bits>(words[pair]);
        best = kLargest ? __hmax2(best, next) : __hmin2(best, next);
      }
      return std::bit_cast<Pack<T, 2>>(static_cast<Bits>(best)).template extreme<kLargest>();
    } else {
      const Floats<kCount> values = to_floats();
      float best = values[0];
#pragma unroll
      for (size_t index = 1; index < kCount; ++index) {
        best = kLargest ? fmaxf(best, values[index]) : fminf(best, values[index]);
      }
      return best;
    }
  }

  __device__ static Pack from_floats(const Floats<kCount>& values) {
    if constexpr (std::is_same_v<T, float>) {
      return std::bit_cast<Pack>(values);
    } else {
      Pack pack;
#pragma unroll
      for (size_t pair = 0; pair < (kCount + 1) / 2; ++pair) {
        pack.words[pair] =
            static_cast<Word>(round_pair(values[2 * pair], values[kCount > 1 ? 2 * pair + 1 : 0]));
      }
      return pack;
    }
  }

 private:
  __device__ static uint32_t round_pair(float low, float high) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return std::bit_cast<uint32_t>(
          static_cast<__nv_bfloat162_raw>(__floats2bfloat162_rn(low, high)));
    } else {
      return std::bit_cast<uint32_t>(static_cast<__half2_raw>(__floats2half2_rn(low, high)));
    }
  }
};

template <typename Unit>
__device__ bool is_aligned_for(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % alignof(Unit) == 0;
}

// `source` need not be aligned, though that is faster.
template <size_t kCount, typename T>
__device__ Floats<kCount> load_floats(const T* source) {
  if (is_aligned_for<Pack<T, kCount>>(source)) {
    return Pack<T, kCount>(*reinterpret_cast<const Pack<T, kCount>*>(source)).to_floats();
  }
  Floats<kCount> values;
#pragma unroll
  for (size_t index = 0; index < kCount; ++index) {
    values[index] = to_float(source[index]);
  }
  return values;
}

// `target` must be aligned for the pack.
template <typename T, size_t kCount>
__device__ void store_pack(T* target, const Floats<kCount>& values) {
  *reinterpret_cast<Pack<T, kCount>*>(target) = Pack<T, kCount>::from_floats(values);
}

// `target` need not be aligned, though that is faster.
template <typename T, size_t kCount>
__device__ void store_floats(T* target, const Floats<kCount>& values) {
  if (is_aligned_for<Pack<T, kCount>>(target)) {
    store_pack(target, values);
    return;
  }
#pragma unroll
  for (size_t index = 0; index < kCount; ++index) {
    store_pack(target + index, Floats<1>{values[index]});
  }
}

}  // namespace onepass::cuda
