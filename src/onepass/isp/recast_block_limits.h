// Applies RecastLimits to only those parts of a block that they may change. Most runs of pixels
// have only mid-tones, and most others only mid-tones and shadows.
#pragma once

#include <bit>
#include <cstdint>

#include "onepass/isp/recast_block.h"
#include "onepass/isp/recast_limits.h"

namespace onepass::isp::inline ONEPASS_ISA {

using RunSet = uint64_t;  // the lowest bit is a block's last run
static_assert(kBlockPixels / Run::kCount <= 64);

// Floats are in the order of their bits, unless both are negative. A processor has more units that
// compare integers.
ONEPASS_INLINE simd::Ints bits_of(const NarrowLanes& values) {
  return std::bit_cast<simd::Ints>(values.raw[0]);
}

ONEPASS_INLINE simd::Ints larger(simd::Ints a, simd::Ints b) { return a < b ? b : a; }

ONEPASS_INLINE simd::Ints strongest_bits(const Block& block, int pixel) {
  const auto [red, green, blue] = load<NarrowLanes>(block, pixel);
  return larger(larger(bits_of(red), bits_of(green)), bits_of(blue));
}

template <bool kHasHighlights>
ONEPASS_INLINE void limit_runs(RunSet runs, const RecastLimits& limits, const Block& linear,
                               Block& light, int count) {
  for (; runs != 0; runs &= runs - 1) {
    const int pixel = count - Run::kCount * (1 + std::countr_zero(runs));
    store(limits.limited<kHasHighlights>(load<Run>(linear, pixel), load<Run>(light, pixel)), light,
          pixel);
  }
}

// Finding the runs first spares a branch for each, which would be hard to predict.
ONEPASS_INLINE void limit(const RecastLimits& limits, const Block& linear, Block& light,
                          int count) {
  RunSet shadows = 0;
  RunSet highlights = 0;
  for (int first = 0; first < count; first += Run::kCount) {
    simd::Ints is_shadow{};
    simd::Ints is_highlight{};
    ONEPASS_UNROLL
    for (int pixel = first; pixel < first + Run::kCount; pixel += simd::kWidth) {
      const simd::Ints after = strongest_bits(light, pixel);
      const auto before = std::bit_cast<NarrowLanes>(strongest_bits(linear, pixel));
      is_shadow |= after > bits_of(limits.over_noise(before));
      is_highlight |= bits_of(before) > bits_of(limits.bright);
      is_highlight |= after > larger(bits_of(limits.under_corner(before)),
                                     bits_of(limits.under_narrow_corner(before)));
    }
    shadows = 2 * shadows + static_cast<RunSet>(is_any(is_shadow));
    highlights = 2 * highlights + static_cast<RunSet>(is_any(is_highlight));
  }
  limit_runs<false>(shadows & ~highlights, limits, linear, light, count);
  limit_runs<true>(highlights, limits, linear, light, count);
}

}  // namespace onepass::isp::inline ONEPASS_ISA
