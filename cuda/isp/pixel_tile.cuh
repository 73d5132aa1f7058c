// Moves pixels between global memory and registers, a warp's tile at a time.
//
// Twelve-byte pixels are a poor stride for global memory. So tiles pass through shared memory:
// global accesses are wide and coalesced, loads run ahead of the math without holding registers,
// and every layout looks the same to the math. A tile belongs to one warp, so __syncwarp is the
// only barrier.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <array>
#include <bit>
#include <cstdint>

#include "launch.cuh"
#include "onepass/isp/apply.h"
#include "pack.cuh"

namespace onepass::isp {

inline constexpr int kLanePixels = 4;
inline constexpr int kTilePixels = kLanePixels * cuda::kWarpSize;

// Which pixels of an image a tile holds. They may wrap over several rows.
struct TileSpan {
  int64_t first;
  int64_t image_pixels;

  [[nodiscard]] __device__ bool is_whole() const { return first <= image_pixels - kTilePixels; }
  [[nodiscard]] __device__ int count() const {
    return is_whole() ? kTilePixels : static_cast<int>(image_pixels - first);
  }
};

template <typename T, int kChannels>
struct PixelTile {
  using Word = cuda::Pack<T, kLanePixels>;
  std::array<Word, size_t{kChannels} * cuda::kWarpSize> words;

  __device__ T* pixel(int index) { return reinterpret_cast<T*>(words.data()) + index * kChannels; }

  __device__ cuda::Floats<kChannels> get(int index) {
    cuda::Floats<kChannels> values;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      values[c] = to_float(pixel(index)[c]);
    }
    return values;
  }

  __device__ void set(int index, const cuda::Floats<kChannels>& values) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      pixel(index)[c] = std::bit_cast<T>(cuda::Pack<T, 1>::from_floats({values[c]}));
    }
  }
};

// Whether every image's first `channels` channels are one aligned run of memory.
ONEPASS_INLINE bool is_packed(const ImageView& view, int64_t channels) {
  const auto word_bytes = static_cast<uintptr_t>(kLanePixels * size_of(view.dtype));
  return view.strides[3] == 1 && view.strides[2] == channels &&
         (view.sizes[1] == 1 || view.strides[1] == channels * view.sizes[2]) &&
         view.strides[0] % kLanePixels == 0 &&
         (reinterpret_cast<uintptr_t>(view.data) & (word_bytes - 1)) == 0;
}

// The first kChannels channels of one image of a batch. `kAllPacked` promises that is_packed holds
// and that there are no more channels, which frees the registers that strides would take.
template <typename T, int kChannels, bool kAllPacked>
class PixelSource {
 public:
  using Tile = PixelTile<T, kChannels>;
  using Word = Tile::Word;

  __device__ PixelSource(const ImageView& view, const Divider& width, int64_t image)
      : view_(view),
        width_(width),
        start_(view.as<T>() + image * view.strides[0]),
        is_packed_(kAllPacked || is_packed(view, kChannels)) {}

  [[nodiscard]] __device__ int64_t channels() const {
    return kAllPacked ? kChannels : view_.sizes[3];
  }
  [[nodiscard]] __device__ int64_t channel_stride() const {
    return kAllPacked ? 1 : view_.strides[3];
  }

  [[nodiscard]] __device__ const T* pixel(int64_t index) const {
    if constexpr (kAllPacked) {
      return start_ + index * kChannels;
    }
    const auto [row, column] = width_.divide(index);
    return start_ + row * view_.strides[1] + column * view_.strides[2];
  }

  // Starts the copy, padding a short tile with zeros. Before sm_80 the copy is an ordinary one.
  __device__ void prefetch(TileSpan span, Tile& tile) const {
    if (is_packed_ && span.is_whole()) {
      prefetch_packed(span.first, tile);
    } else {
      gather(span, tile);
    }
  }

  // For a whole tile of a packed image.
  __device__ void prefetch_packed(int64_t first, Tile& tile) const {
    const Word* source = reinterpret_cast<const Word*>(start_ + first * kChannels);
#pragma unroll
    for (int step = 0; step < kChannels; ++step) {
      const int word = step * cuda::kWarpSize + cuda::lane_index();
      __pipeline_memcpy_async(&tile.words[word], source + word, sizeof(Word));
    }
  }

 private:
  __device__ void gather(TileSpan span, Tile& tile) const {
    // Ordinary loads overlap only when unrolled.
    constexpr int kUnroll = sizeof(T) == 4 ? 1 : kLanePixels;
#pragma unroll kUnroll
    for (int step = 0; step < kLanePixels; ++step) {
      const int index = step * cuda::kWarpSize + cuda::lane_index();
      const T* source = pixel(span.first + index);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        T* target = tile.pixel(index) + c;
        // An asynchronous copy moves four bytes or more.
        if (sizeof(T) == 4 && index < span.count()) {
          __pipeline_memcpy_async(target, source + c * channel_stride(), 4);
        } else {
          *target = index < span.count() ? source[c * channel_stride()] : T{};
        }
      }
    }
  }

  const ImageView& view_;
  const Divider& width_;
  const T* start_;
  bool is_packed_;
};

// Writes a tile into a contiguous image: three channels from `tile`, any others from `extras`.
template <typename T, bool kAllPacked>
__device__ void write_tile(PixelTile<T, 3>& tile, TileSpan span,
                           const PixelSource<T, 3, kAllPacked>& extras, T* image) {
  using Word = PixelTile<T, 3>::Word;
  const int64_t channels = extras.channels();
  T* target = image + span.first * channels;
  const bool is_aligned = kAllPacked || cuda::is_aligned_for<Word>(image);
  if (channels == 3 && span.is_whole() && is_aligned) {
#pragma unroll
    for (int step = 0; step < 3; ++step) {
      const int word = step * cuda::kWarpSize + cuda::lane_index();
      reinterpret_cast<Word*>(target)[word] = tile.words[word];
    }
  } else if (channels == 3) {
#pragma unroll 1
    for (int element = cuda::lane_index(); element < 3 * span.count(); element += cuda::kWarpSize) {
      target[element] = tile.pixel(0)[element];
    }
  } else if (channels == 4 && span.is_whole() && is_aligned) {
    std::array<T, kLanePixels> fourth;
#pragma unroll
    for (int step = 0; step < kLanePixels; ++step) {
      const int index = step * cuda::kWarpSize + cuda::lane_index();
      fourth[step] = extras.pixel(span.first + index)[3 * extras.channel_stride()];
    }
#pragma unroll
    for (int step = 0; step < kLanePixels; ++step) {
      const int index = step * cuda::kWarpSize + cuda::lane_index();
      const T* rgb = tile.pixel(index);
      reinterpret_cast<Word*>(target)[index] =
          std::bit_cast<Word>(std::array{rgb[0], rgb[1], rgb[2], fourth[step]});
    }
  } else {
#pragma unroll 1
    for (int index = cuda::lane_index(); index < span.count(); index += cuda::kWarpSize) {
      const T* source = extras.pixel(span.first + index);
#pragma unroll 1
      for (int64_t c = 0; c < channels; ++c) {
        target[index * channels + c] =
            c < 3 ? tile.pixel(index)[c] : source[c * extras.channel_stride()];
      }
    }
  }
}

}  // namespace onepass::isp
