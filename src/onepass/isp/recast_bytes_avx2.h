// Look-ups in ByteResponses, one value at a time. AVX2's gathers would be simpler, but are slower.
// Loads and stores set the pace, so one load brings two indices, and results fill a register.
#pragma once

#include <immintrin.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "onepass/isp/recast.h"
#include "onepass/isp/recast_block.h"

namespace onepass::isp::avx2 {

inline constexpr int kPixels = Run::kCount;

// Calls `body` with 0, 1, 2, ... as constants, which blending and inserting need.
template <int kCount, typename Body>
ONEPASS_INLINE void for_each_constant(const Body& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) __attribute__((always_inline)) {
    (body(std::integral_constant<int, kIndex>()), ...);
  }(std::make_integer_sequence<int, kCount>());
}

// Element `index`, from one load for two neighbours, which the compiler shares between them.
template <typename T>
ONEPASS_INLINE size_t element_of(const T* elements, int index) {
  using Pair = std::conditional_t<sizeof(T) == 1, uint16_t, uint32_t>;
  const size_t pair = simd::load_unaligned<Pair>(elements + (index - index % 2));
  return index % 2 == 0 ? static_cast<T>(pair) : pair >> (8 * sizeof(T));
}

ONEPASS_INLINE void decode(const ByteResponses& responses, const uint8_t* pixels, Block& block,
                           int count) {
  for (int first = 0; first < count; first += simd::kWidth, pixels += ptrdiff_t{3} * simd::kWidth) {
    Rgb<NarrowLanes> light{};
    for_each_constant<3 * simd::kWidth>([&](auto value) __attribute__((always_inline)) {
      constexpr int kChannel = value % 3;
      constexpr int kLane = value / 3;
      const __m256 found = _mm256_set1_ps(responses.linear[kChannel][element_of(pixels, value)]);
      simd::Floats& lanes = light[kChannel].raw[0];
      lanes = kLane == 0 ? found : _mm256_blend_ps(lanes, found, 1 << kLane);
    });
    store(light, block, first);
  }
}

// Packing saturates, so even a NaN stays inside the table.
ONEPASS_INLINE void find_entries(const float* light, uint16_t* entries) {
  const auto half = [](const float* values) {
    return _mm256_srai_epi32(simd::load_unaligned<__m256i>(values), ByteResponses::kDroppedBits);
  };
  const __m256i codes = _mm256_packus_epi32(half(light), half(light + simd::kWidth));
  const __m256i places =
      _mm256_subs_epu16(codes, _mm256_set1_epi16(static_cast<int16_t>(ByteResponses::kFirstEntry)));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(entries), places);
}

ONEPASS_INLINE void store_bytes(const ByteResponses& responses, const Rgb<const uint16_t*>& entries,
                                uint8_t* pixels) {
  __m128i parts[3]{};
  for_each_constant<3 * kPixels>([&](auto value) __attribute__((always_inline)) {
    constexpr int kChannel = value % 3;
    constexpr int kPixel = value / 3;
    // Packing takes four values from each register in turn.
    constexpr int kPlace = kPixel % 8 / 4 * 8 + kPixel / 8 * 4 + kPixel % 4;
    const uint8_t byte = responses.bytes[kChannel][element_of(entries[kChannel], kPlace)];
    parts[value / 16] = _mm_insert_epi8(parts[value / 16], byte, value % 16);
  });
  ONEPASS_UNROLL
  for (int part = 0; part < 3; ++part) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(pixels) + part, parts[part]);
  }
}

ONEPASS_INLINE void encode(const ByteResponses& responses, const Block& block, uint8_t* pixels,
                           int count) {
  alignas(64) Rgb<std::array<uint16_t, kBlockPixels>> entries;
  for (ptrdiff_t first = 0; first < count; first += kPixels) {
    ONEPASS_UNROLL
    for (int c = 0; c < 3; ++c) {
      find_entries(&block[c][first], &entries[c][first]);
    }
  }
  const auto& [red, green, blue] = entries;
  for (ptrdiff_t first = 0; first < count; first += kPixels) {
    store_bytes(responses, {&red[first], &green[first], &blue[first]}, pixels + 3 * first);
  }
}

}  // namespace onepass::isp::avx2
