// A row is split into planes a block at a time, so the math runs on full registers.
#include <array>
#include <bit>
#include <cstring>
#include <type_traits>

#include "onepass/core/lanes.h"
#include "onepass/isp/recast.h"

namespace onepass::isp {
namespace {

using V = Lanes<2>;

constexpr int kBlockPixels = 128;
constexpr ptrdiff_t kRunPixels = 8;  // unrolled: a loop's own steps would cost a third more
constexpr float kWhite16 = 65535;

struct alignas(64) Block {
  Rgb<std::array<float, kBlockPixels>> planes;
  Rgb<std::array<uint32_t, kBlockPixels>> entries;  // of ByteResponses::bytes
};

// Calls `body(pixel, channel)` over a block.
template <typename Body>
ONEPASS_INLINE void for_each_value(const Body& body) {
  for (ptrdiff_t run = 0; run < kBlockPixels; run += kRunPixels) {
    ONEPASS_UNROLL
    for (ptrdiff_t pixel = 0; pixel < kRunPixels; ++pixel) {
      body(run + pixel, 0);
      body(run + pixel, 1);
      body(run + pixel, 2);
    }
  }
}

// Written so that NaN, from absurd parameters, becomes black.
ONEPASS_INLINE V bounded(const V& value) {
  return select(ByteResponses::kDarkest < value, at_most(value, 1.0F), ByteResponses::kDarkest);
}

ONEPASS_INLINE void store_entries(const V& light, uint32_t* entries) {
  ONEPASS_UNROLL
  for (const simd::Floats& part : bounded(light).raw) {
    const auto bits = std::bit_cast<simd::Bits>(part) >> ByteResponses::kDroppedBits;
    const simd::Bits places = bits - ByteResponses::kFirstEntry;
    std::memcpy(entries, &places, sizeof places);
    entries += simd::kWidth;
  }
}

// `corner` is the first pixel's centre.
template <typename T>
ONEPASS_INLINE void recast_block(const RecastConstants& constants,
                                 [[maybe_unused]] const ByteResponses* responses,
                                 const SensorMapping& to_sensor, Position<float> corner,
                                 T* values) {
  constexpr bool kIsBytes = std::is_same_v<T, uint8_t>;
  Block block;
  auto& planes = block.planes;
  for_each_value([&](ptrdiff_t pixel, int c) {
    const T value = values[3 * pixel + c];
    if constexpr (kIsBytes) {
      planes[c][pixel] = responses->linear[c][value];
    } else {
      planes[c][pixel] = std::is_same_v<T, float> ? value : value / kWhite16;
    }
  });
  for (int pixel = 0; pixel < kBlockPixels; pixel += V::kCount) {
    const auto position =
        to_sensor(V::numbers() + (corner[0] + static_cast<float>(pixel)), V(corner[1]));
    Rgb<V> rgb{V::load(&planes[0][pixel]), V::load(&planes[1][pixel]), V::load(&planes[2][pixel])};
    rgb = kIsBytes ? relit(constants, rgb, position) : recast_pixel(constants, rgb, position);
    ONEPASS_UNROLL
    for (int c = 0; c < 3; ++c) {
      if constexpr (kIsBytes) {
        store_entries(rgb[c], &block.entries[c][pixel]);
      } else {
        (std::is_same_v<T, float> ? rgb[c] : bounded(rgb[c]) * kWhite16 + 0.5F)
            .store(&planes[c][pixel]);
      }
    }
  }
  for_each_value([&](ptrdiff_t pixel, int c) {
    if constexpr (kIsBytes) {
      values[3 * pixel + c] = responses->bytes[c][block.entries[c][pixel]];
    } else {
      values[3 * pixel + c] = static_cast<T>(planes[c][pixel]);
    }
  });
}

}  // namespace

template <CpuIsa kIsa, typename T>
void RecastLoops<kIsa, T>::row(const RecastConstants& constants, const ByteResponses* responses,
                               const Raster<T>& photo, int64_t row) {
  const SensorMapping to_sensor(photo.width, photo.height);
  std::array<T, size_t{3} * kBlockPixels> padded{};
  for (int64_t first = 0; first < photo.width; first += kBlockPixels) {
    T* values = photo.data + 3 * (row * photo.width + first);
    const bool is_partial = photo.width - first < kBlockPixels;
    const size_t bytes = 3 * sizeof(T) * (photo.width - first);
    if (is_partial) {
      std::memcpy(padded.data(), values, bytes);
    }
    recast_block(constants, responses, to_sensor,
                 {static_cast<float>(first) + 0.5F, static_cast<float>(row) + 0.5F},
                 is_partial ? padded.data() : values);
    if (is_partial) {
      std::memcpy(values, padded.data(), bytes);
    }
  }
}

template struct RecastLoops<kThisIsa, uint8_t>;
template struct RecastLoops<kThisIsa, uint16_t>;
template struct RecastLoops<kThisIsa, float>;

}  // namespace onepass::isp
