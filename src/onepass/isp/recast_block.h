// Part of a row of pixels, split into planes so that the math works on full registers.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "onepass/core/lanes.h"
#include "onepass/isp/pixel_math.h"

namespace onepass::isp::inline ONEPASS_ISA {

inline constexpr int kBlockPixels = 320;

using Plane = std::array<float, kBlockPixels>;
using Block = Rgb<Plane>;

// The pixels that are looked up, and limited, together. A row's last block may be shorter than the
// others, so functions take a `count` of pixels, which is a whole number of runs.
using Run = Lanes<2>;

template <typename V>
ONEPASS_INLINE Rgb<V> load(const Block& block, int pixel) {
  return {V::load(&block[0][pixel]), V::load(&block[1][pixel]), V::load(&block[2][pixel])};
}

template <typename V>
ONEPASS_INLINE void store(const Rgb<V>& rgb, Block& block, int pixel) {
  ONEPASS_UNROLL
  for (int c = 0; c < 3; ++c) {
    rgb[c].store(&block[c][pixel]);
  }
}

// Whether a comparison held in any lane.
ONEPASS_INLINE bool is_any(simd::Ints mask) {
#ifdef __AVX512F__
  return _mm512_movepi32_mask(std::bit_cast<__m512i>(mask)) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_ps(std::bit_cast<__m256>(mask)) != 0;
#elif defined(__aarch64__)
  return vmaxvq_u32(std::bit_cast<uint32x4_t>(mask)) != 0;
#else
  using Halves = std::array<uint64_t, 2>;
  const auto [low, high] = std::bit_cast<Halves>(mask);
  return (low | high) != 0;
#endif
}

// Where a block's pixels are, in the coordinates that vignetting uses.
struct Places {
  float first_x = 0, y = 0, step = 0;

  Places() = default;
  ONEPASS_INLINE Places(const SensorMapping& to_sensor, int64_t column, int64_t row)
      : first_x(to_sensor(static_cast<float>(column) + 0.5F, 0.0F)[0]),
        y(to_sensor(0.0F, static_cast<float>(row) + 0.5F)[1]),
        step(to_sensor.scale) {}

  // Counted from the block's first pixel.
  template <typename V>
  [[nodiscard]] ONEPASS_INLINE Position<V> at(const V& pixels) const {
    return {pixels * step + first_x, y};
  }

  [[nodiscard]] ONEPASS_INLINE Position<Run> of_run(int first) const {
    return at(Run::numbers() + static_cast<float>(first));
  }
};

}  // namespace onepass::isp::inline ONEPASS_ISA
