// Takes a row through the recast, a block at a time.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <type_traits>

#include "onepass/core/lanes.h"
#include "onepass/isp/recast.h"
#include "onepass/isp/recast_relight.h"
#ifdef __AVX512BW__
#include "onepass/isp/recast_bytes_avx512.h"
#elif defined(__AVX2__)
#include "onepass/isp/recast_bytes_avx2.h"
#endif

namespace onepass::isp {
namespace {

constexpr ptrdiff_t kUnrolled = 8;  // a loop's own steps would cost a third more
constexpr float kWhite16 = 65535;

// Calls `body(pixel, channel)` over a block.
template <typename Body>
ONEPASS_INLINE void for_each_value(int count, const Body& body) {
  for (ptrdiff_t first = 0; first < count; first += kUnrolled) {
    ONEPASS_UNROLL
    for (ptrdiff_t pixel = 0; pixel < kUnrolled; ++pixel) {
      body(first + pixel, 0);
      body(first + pixel, 1);
      body(first + pixel, 2);
    }
  }
}

// `at_least` drops a NaN bound, so a NaN from absurd parameters cannot leave a table.
template <typename Values>
ONEPASS_INLINE Values bounded(const Values& value) {
  return at_most(at_least(Values(ByteResponses::kDarkest), value), 1.0F);
}

#ifdef __AVX512BW__
ONEPASS_INLINE void decode(const ByteResponses& responses, const uint8_t* values, Block& block,
                           int count) {
  auto& [red, green, blue] = block;
  for (ptrdiff_t pixel = 0; pixel < count; pixel += avx512::kPixels) {
    avx512::decode(responses, values + 3 * pixel, {&red[pixel], &green[pixel], &blue[pixel]});
  }
}

ONEPASS_INLINE void encode(const ByteResponses& responses, const Block& block, uint8_t* values,
                           int count) {
  const auto& [red, green, blue] = block;
  for (ptrdiff_t pixel = 0; pixel < count; pixel += avx512::kPixels) {
    avx512::encode(responses, {&red[pixel], &green[pixel], &blue[pixel]}, values + 3 * pixel);
  }
}
#elif defined(__AVX2__)
using avx2::decode;
using avx2::encode;
#else
ONEPASS_INLINE void decode(const ByteResponses& responses, const uint8_t* values, Block& block,
                           int count) {
  for_each_value(count, [&](ptrdiff_t pixel, int c) {
    block[c][pixel] = responses.linear[c][values[3 * pixel + c]];
  });
}

ONEPASS_INLINE void encode(const ByteResponses& responses, const Block& block, uint8_t* values,
                           int count) {
  using Entries = std::array<uint32_t, kBlockPixels>;
  Rgb<Entries> entries;
  for (int c = 0; c < 3; ++c) {
    for (int pixel = 0; pixel < count; pixel += simd::kWidth) {
      const NarrowLanes light = bounded(NarrowLanes::load(&block[c][pixel]));
      const simd::Bits places =
          (std::bit_cast<simd::Bits>(light.raw[0]) >> ByteResponses::kDroppedBits) -
          ByteResponses::kFirstEntry;
      std::memcpy(&entries[c][pixel], &places, sizeof places);
    }
  }
  for_each_value(count, [&](ptrdiff_t pixel, int c) {
    values[3 * pixel + c] = responses.bytes[c][entries[c][pixel]];
  });
}
#endif

// Calls `body(places, values, count)` on each of a row's blocks. The last is padded to whole runs.
template <typename T, typename Body>
ONEPASS_INLINE void for_each_block(const Raster<T>& photo, int64_t row, const Body& body) {
  const SensorMapping to_sensor(photo.width, photo.height);
  std::array<T, size_t{3} * kBlockPixels> padded;
  for (int64_t first = 0; first < photo.width; first += kBlockPixels) {
    T* values = photo.data + 3 * (row * photo.width + first);
    const auto pixels = static_cast<int>(std::min<int64_t>(photo.width - first, kBlockPixels));
    const int count = (pixels + Run::kCount - 1) / Run::kCount * Run::kCount;
    const size_t bytes = 3 * sizeof(T) * pixels;
    if (pixels < count) {
      padded = {};
      std::memcpy(padded.data(), values, bytes);
    }
    body(Places(to_sensor, first, row), pixels < count ? padded.data() : values, count);
    if (pixels < count) {
      std::memcpy(values, padded.data(), bytes);
    }
  }
}

template <int kFalloffs>
void recast_bytes(const RecastConstants& constants, const ByteResponses& responses,
                  const Raster<uint8_t>& photo, int64_t row) {
  Relighter<kFalloffs> relighter(constants);
  for_each_block(photo, row, [&](const Places& places, uint8_t* values, int count) {
    alignas(64) Block linear;
    alignas(64) Block light;
    relighter.move_to(places);
    decode(responses, values, linear, count);
    relighter.relight(linear, light, count);
    encode(responses, light, values, count);
  });
}

template <typename T>
ONEPASS_INLINE void recast_block(const RecastConstants& constants, const Places& places, T* values,
                                 int count) {
  alignas(64) Block block;
  for_each_value(count, [&](ptrdiff_t pixel, int c) {
    const T value = values[3 * pixel + c];
    block[c][pixel] = std::is_same_v<T, float> ? value : value / kWhite16;
  });
  for (int pixel = 0; pixel < count; pixel += Run::kCount) {
    Rgb<Run> rgb = recast_pixel(constants, load<Run>(block, pixel), places.of_run(pixel));
    if constexpr (std::is_same_v<T, uint16_t>) {
      ONEPASS_UNROLL
      for (Run& value : rgb) {
        value = bounded(value) * kWhite16 + 0.5F;
      }
    }
    store(rgb, block, pixel);
  }
  for_each_value(count, [&](ptrdiff_t pixel, int c) {
    values[3 * pixel + c] = static_cast<T>(block[c][pixel]);
  });
}

}  // namespace

template <CpuIsa kIsa, typename T>
void RecastLoops<kIsa, T>::row(const RecastConstants& constants, const ByteResponses* responses,
                               const Raster<T>& photo, int64_t row) {
  if constexpr (std::is_same_v<T, uint8_t>) {
    (constants.has_one_falloff ? recast_bytes<1> : recast_bytes<3>)(constants, *responses, photo,
                                                                    row);
  } else {
    for_each_block(photo, row, [&](const Places& places, T* values, int count) {
      recast_block(constants, places, values, count);
    });
  }
}

template struct RecastLoops<kThisIsa, uint8_t>;
template struct RecastLoops<kThisIsa, uint16_t>;
template struct RecastLoops<kThisIsa, float>;

}  // namespace onepass::isp
