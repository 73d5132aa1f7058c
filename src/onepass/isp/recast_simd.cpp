// A row is split into planes a block at a time, so the math runs on full registers.
#include <array>
#include <bit>
#include <cstring>
#include <type_traits>
#include <utility>

#include "onepass/core/lanes.h"
#include "onepass/isp/recast.h"
#ifdef __AVX512BW__
#include "onepass/isp/recast_bytes_avx512.h"
#elif defined(__AVX2__)
#include "onepass/isp/recast_bytes_avx2.h"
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

// `at_least` drops a NaN bound, so a NaN from absurd parameters cannot leave a table.
template <typename Values>
ONEPASS_INLINE Values bounded(const Values& value) {
  return at_most(at_least(Values(ByteResponses::kDarkest), value), 1.0F);
}

ONEPASS_INLINE bool has_positive(const V& values) {
  const auto is_positive = V(0.0F) < values;
  const simd::Ints either = is_positive.raw[0] | is_positive.raw[1];
  uint64_t any = 0;
  for (const uint64_t pair : std::bit_cast<std::array<uint64_t, simd::kWidth / 2>>(either)) {
    any |= pair;
  }
  return any != 0;
}

template <typename Values = V>
ONEPASS_INLINE Rgb<Values> load(const Block& block, int pixel) {
  return {Values::load(&block[0][pixel]), Values::load(&block[1][pixel]),
          Values::load(&block[2][pixel])};
}

template <typename Values>
ONEPASS_INLINE void store(const Rgb<Values>& rgb, Block& block, int pixel) {
  ONEPASS_UNROLL
  for (int c = 0; c < 3; ++c) {
    rgb[c].store(&block[c][pixel]);
  }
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
#ifdef __AVX2__
  for (ptrdiff_t pixel = 0; pixel < kBlockPixels; pixel += simd::kWidth) {
    ONEPASS_UNROLL
    for (int c = 0; c < 3; ++c) {
      simd::store(&block[c][pixel],
                  avx2::look_up_light(responses.linear[c].data(), values + 3 * pixel + c,
                                      std::make_integer_sequence<int, simd::kWidth>()));
    }
  }
#else
  for_each_value([&](ptrdiff_t pixel, int c) {
    block[c][pixel] = responses.linear[c][values[3 * pixel + c]];
  });
#endif
}

ONEPASS_INLINE void encode(const ByteResponses& responses, const Block& block, uint8_t* values) {
  Rgb<std::array<uint32_t, kBlockPixels>> entries;
  for (int c = 0; c < 3; ++c) {
    ONEPASS_UNROLL
    for (int pixel = 0; pixel < kBlockPixels; pixel += simd::kWidth) {
      const NarrowLanes light = bounded(NarrowLanes::load(&block[c][pixel]));
      const simd::Bits places =
          (std::bit_cast<simd::Bits>(light.raw[0]) >> ByteResponses::kDroppedBits) -
          ByteResponses::kFirstEntry;
      std::memcpy(&entries[c][pixel], &places, sizeof places);
    }
  }
#ifdef __AVX2__
  constexpr int kBytes = 16;
  constexpr auto kLanes = std::make_integer_sequence<int, kBytes>();
  for (ptrdiff_t first = 0; first < kBlockPixels; first += kBytes) {
    const auto byte_of = [&](int value) {
      return responses.bytes[value % 3][entries[value % 3][first + value / 3]];
    };
    avx2::store_bytes<0>(byte_of, values + 3 * first, kLanes);
    avx2::store_bytes<kBytes>(byte_of, values + 3 * first, kLanes);
    avx2::store_bytes<2 * kBytes>(byte_of, values + 3 * first, kLanes);
  }
#else
  for_each_value([&](ptrdiff_t pixel, int c) {
    values[3 * pixel + c] = responses.bytes[c][entries[c][pixel]];
  });
#endif
}
#endif

// Where a block's pixels are, in the coordinates that vignetting uses.
struct Places {
  V first_xs;
  float y, step;

  ONEPASS_INLINE Places(const SensorMapping& to_sensor, int64_t column, int64_t row)
      : first_xs(to_sensor(V::numbers() + (static_cast<float>(column) + 0.5F), V(0.0F))[0]),
        y(to_sensor(0.0F, static_cast<float>(row) + 0.5F)[1]),
        step(to_sensor.scale) {}

  [[nodiscard]] ONEPASS_INLINE Position<V> from(int pixel) const {
    return {first_xs + V(step) * static_cast<float>(pixel), y};
  }
};

// Short loops, one after another, keep their constants in AVX2's few registers.
template <int kFalloffs>
ONEPASS_INLINE void relight(const RecastConstants& constants, const Places& places,
                            const Block& linear, Block& light) {
  // Each pixel's light takes the place of its shares.
  V least_share = 1.0F;
  for (int c = 0; c < kFalloffs; ++c) {
    ONEPASS_UNROLL
    for (int pixel = 0; pixel < kBlockPixels; pixel += V::kCount) {
      const V share = constants.share_of_light(c, places.from(pixel));
      share.store(&light[c][pixel]);
      least_share = at_most(share, least_share);
    }
  }
  const RecastLimits& limits = constants.limits;
  // Only AVX-512 has the registers for two chains of this at once.
  using Mixed = std::conditional_t<simd::kWidth == 16, V, NarrowLanes>;
  for (int pixel = 0; pixel < kBlockPixels; pixel += Mixed::kCount) {
    const Rgb<Mixed> before = load<Mixed>(linear, pixel);
    if constexpr (kFalloffs == 1) {
      store(relit<false>(constants, before, Mixed::load(&light[0][pixel])), light, pixel);
    } else {
      store(relit<false>(constants, before, load<Mixed>(light, pixel)), light, pixel);
    }
  }
  V darkest = 1.0F;
  V brightest = 0.0F;
  V highest = 0.0F;
  for (int pixel = 0; pixel < kBlockPixels; pixel += V::kCount) {
    const V before = strongest(load(linear, pixel));
    darkest = at_most(before, darkest);
    brightest = at_least(before, brightest);
    highest = at_least(limits.height(before, strongest(load(light, pixel))), highest);
  }
  // A change of colour can at most move the light of three channels into one.
  const V largest_gain = 3 * constants.remix.gain / least_share;
  // Most blocks have only mid-tones.
  if (constants.has_limits &&
      has_positive(limits.urgency(darkest, brightest, highest, largest_gain))) {
    for (int pixel = 0; pixel < kBlockPixels; pixel += V::kCount) {
      store(limits.limited(load(linear, pixel), load(light, pixel)), light, pixel);
    }
  }
}

ONEPASS_INLINE void recast_block(const RecastConstants& constants, const ByteResponses* responses,
                                 const Places& places, uint8_t* values) {
  alignas(64) Block linear;
  alignas(64) Block light;
  decode(*responses, values, linear);
  if (constants.has_one_falloff) {
    relight<1>(constants, places, linear, light);
  } else {
    relight<3>(constants, places, linear, light);
  }
  encode(*responses, light, values);
}

template <typename T>
ONEPASS_INLINE void recast_block(const RecastConstants& constants,
                                 const ByteResponses* /*responses*/, const Places& places,
                                 T* values) {
  alignas(64) Block block;
  for_each_value([&](ptrdiff_t pixel, int c) {
    const T value = values[3 * pixel + c];
    block[c][pixel] = std::is_same_v<T, float> ? value : value / kWhite16;
  });
  for (int pixel = 0; pixel < kBlockPixels; pixel += V::kCount) {
    Rgb<V> rgb = recast_pixel(constants, load(block, pixel), places.from(pixel));
    if constexpr (std::is_same_v<T, uint16_t>) {
      ONEPASS_UNROLL
      for (V& value : rgb) {
        value = bounded(value) * kWhite16 + 0.5F;
      }
    }
    store(rgb, block, pixel);
  }
  for_each_value(
      [&](ptrdiff_t pixel, int c) { values[3 * pixel + c] = static_cast<T>(block[c][pixel]); });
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
    recast_block(constants, responses, {to_sensor, first, row},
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
