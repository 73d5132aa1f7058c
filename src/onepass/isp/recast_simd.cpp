// A row is split into planes a block at a time, so the math runs on full registers.
#include <array>
#include <bit>
#include <cstring>
#include <type_traits>

#include "onepass/core/lanes.h"
#include "onepass/isp/recast.h"
#ifdef __AVX512BW__
#include "onepass/isp/recast_bytes_avx512.h"
#endif

namespace onepass::isp {
namespace {

using V = Lanes<2>;

constexpr int kBlockPixels = 128;
constexpr ptrdiff_t kRunPixels = 8;  // unrolled: a loop's own steps would cost a third more
constexpr float kWhite16 = 65535;

using Block = Rgb<std::array<float, kBlockPixels>>;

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

// Written so that NaN, from absurd parameters, cannot leave a table.
template <typename Values>
ONEPASS_INLINE Values bounded(const Values& value) {
  return select(ByteResponses::kDarkest < value, at_most(value, 1.0F), ByteResponses::kDarkest);
}

ONEPASS_INLINE bool exceeds(const Block::value_type& plane, float bound) {
  NarrowLanes most = bound;
  ONEPASS_UNROLL
  for (int pixel = 0; pixel < kBlockPixels; pixel += NarrowLanes::kCount) {
    most = at_least(NarrowLanes::load(&plane[pixel]), most);
  }
  const simd::Ints is_above = (bound < most).raw[0];
  uint64_t any = 0;
  for (const uint64_t pair : std::bit_cast<std::array<uint64_t, simd::kWidth / 2>>(is_above)) {
    any |= pair;
  }
  return any != 0;
}

#ifdef __AVX512BW__
ONEPASS_INLINE void decode(const ByteResponses& responses, const uint8_t* values, Block& block) {
  auto& [red, green, blue] = block;
  for (ptrdiff_t pixel = 0; pixel < kBlockPixels; pixel += avx512::kPixels) {
    avx512::decode(responses, values + 3 * pixel, {&red[pixel], &green[pixel], &blue[pixel]});
  }
}

ONEPASS_INLINE void encode(const ByteResponses& responses, const Block& block, uint8_t* values) {
  const auto& [red, green, blue] = block;
  for (ptrdiff_t pixel = 0; pixel < kBlockPixels; pixel += avx512::kPixels) {
    avx512::encode(responses, {&red[pixel], &green[pixel], &blue[pixel]}, values + 3 * pixel);
  }
}
#else
ONEPASS_INLINE void decode(const ByteResponses& responses, const uint8_t* values, Block& block) {
  for_each_value([&](ptrdiff_t pixel, int c) {
    block[c][pixel] = responses.linear[c][values[3 * pixel + c]];
  });
}

ONEPASS_INLINE void encode(const ByteResponses& responses, const Block& block, uint8_t* values) {
  Rgb<std::array<uint32_t, kBlockPixels>> entries;
  for (int c = 0; c < 3; ++c) {
    for (int pixel = 0; pixel < kBlockPixels; pixel += simd::kWidth) {
      const NarrowLanes light = bounded(NarrowLanes::load(&block[c][pixel]));
      const simd::Bits places =
          (std::bit_cast<simd::Bits>(light.raw[0]) >> ByteResponses::kDroppedBits) -
          ByteResponses::kFirstEntry;
      std::memcpy(&entries[c][pixel], &places, sizeof places);
    }
  }
  for_each_value([&](ptrdiff_t pixel, int c) {
    values[3 * pixel + c] = responses.bytes[c][entries[c][pixel]];
  });
}
#endif

// `corner` is the first pixel's centre.
template <typename T>
ONEPASS_INLINE void recast_block(const RecastConstants& constants,
                                 [[maybe_unused]] const ByteResponses* responses,
                                 const SensorMapping& to_sensor, Position<float> corner,
                                 T* values) {
  constexpr bool kIsBytes = std::is_same_v<T, uint8_t>;
  alignas(64) Block block;
  if constexpr (kIsBytes) {
    decode(*responses, values, block);
  } else {
    for_each_value([&](ptrdiff_t pixel, int c) {
      const T value = values[3 * pixel + c];
      block[c][pixel] = std::is_same_v<T, float> ? value : value / kWhite16;
    });
  }
  // White needs all three channels, so one can rule it out.
  const bool may_be_white = !kIsBytes || exceeds(block[1], constants.white_start[1]);
  for (int pixel = 0; pixel < kBlockPixels; pixel += V::kCount) {
    const auto position =
        to_sensor(V::numbers() + (corner[0] + static_cast<float>(pixel)), V(corner[1]));
    Rgb<V> rgb{V::load(&block[0][pixel]), V::load(&block[1][pixel]), V::load(&block[2][pixel])};
    rgb = kIsBytes ? relit(constants, rgb, position, may_be_white)
                   : recast_pixel(constants, rgb, position);
    ONEPASS_UNROLL
    for (int c = 0; c < 3; ++c) {
      const V value = std::is_same_v<T, uint16_t> ? bounded(rgb[c]) * kWhite16 + 0.5F : rgb[c];
      value.store(&block[c][pixel]);
    }
  }
  if constexpr (kIsBytes) {
    encode(*responses, block, values);
  } else {
    for_each_value(
        [&](ptrdiff_t pixel, int c) { values[3 * pixel + c] = static_cast<T>(block[c][pixel]); });
  }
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
