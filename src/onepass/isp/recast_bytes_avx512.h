// ByteResponses for 32 pixels at once, by permuting words in registers. AVX-512's gathers would be
// simpler, but since Intel's fix for Downfall they are slower than one look-up at a time.
#pragma once

#include <immintrin.h>

#include "onepass/isp/recast.h"

namespace onepass::isp::avx512 {

inline constexpr int kPixels = 32;
using Words = __m512i;
using Order = std::array<uint16_t, kPixels>;

// From the `kCount` entries of `table`, by the low bits of each index.
template <int kCount>
ONEPASS_INLINE Words look_up(const uint16_t* table, Words index) {
  if constexpr (kCount == 1) {
    return _mm512_set1_epi16(static_cast<int16_t>(*table));
  } else if constexpr (kCount == 32) {
    return _mm512_permutexvar_epi16(index, _mm512_loadu_si512(table));
  } else if constexpr (kCount == 64) {
    return _mm512_permutex2var_epi16(_mm512_loadu_si512(table), index,
                                     _mm512_loadu_si512(table + 32));
  } else {
    constexpr int kHalf = kCount / 2;
    return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(index, _mm512_set1_epi16(kHalf)),
                                   look_up<kHalf>(table, index),
                                   look_up<kHalf>(table + kHalf, index));
  }
}

// Register `kPart` of three, after word i of them all has been replaced by word kSource(i).
template <auto kSource, int kPart>
ONEPASS_INLINE Words reordered(const Words (&words)[3]) {
  static constexpr Order kOrder = [] {
    Order order{};
    for (int lane = 0; lane < kPixels; ++lane) {
      order[lane] = kSource(kPart * kPixels + lane);
    }
    return order;
  }();
  constexpr __mmask32 kFromThird = [] {
    __mmask32 mask = 0;
    for (int lane = 0; lane < kPixels; ++lane) {
      mask |= kOrder[lane] >= 2 * kPixels ? 1U << lane : 0;
    }
    return mask;
  }();
  const Words order = _mm512_loadu_si512(kOrder.data());
  return _mm512_mask_permutexvar_epi16(_mm512_permutex2var_epi16(words[0], order, words[1]),
                                       kFromThird, order, words[2]);
}

// A plane of words has four pixels from each half in turn, as packing and unpacking order them.
constexpr int to_planes(int word) {
  const int lane = word % kPixels;
  return 3 * (lane % 8 / 4 * 16 + lane / 8 * 4 + lane % 4) + word / kPixels;
}

constexpr int to_pixels(int word) {
  const int pixel = word / 3;
  return kPixels * (word % 3) + pixel % 16 / 4 * 8 + pixel / 16 * 4 + pixel % 4;
}

ONEPASS_INLINE void store_light(__m512i codes, float* light) {
  const __m512 darkest = _mm512_set1_ps(ByteResponses::kDarkest);
  const __m512i above = _mm512_slli_epi32(codes, ByteResponses::kCodeDroppedBits);
  const __m512i bits = _mm512_add_epi32(above, _mm512_castps_si512(darkest));
  _mm512_storeu_ps(light, _mm512_sub_ps(_mm512_castsi512_ps(bits), darkest));
}

ONEPASS_INLINE void decode(const ByteResponses& responses, const uint8_t* pixels,
                           const Rgb<float*>& planes) {
  const auto part = [&](ptrdiff_t index) {
    return _mm512_cvtepu8_epi16(_mm256_loadu_epi8(pixels + index * kPixels));
  };
  const Words words[3]{part(0), part(1), part(2)};
  const Words bytes[3]{reordered<to_planes, 0>(words), reordered<to_planes, 1>(words),
                       reordered<to_planes, 2>(words)};
  ONEPASS_UNROLL
  for (int c = 0; c < 3; ++c) {
    const Words codes = look_up<256>(responses.linear_codes[c].data(), bytes[c]);
    store_light(_mm512_unpacklo_epi16(codes, Words{}), planes[c]);
    store_light(_mm512_unpackhi_epi16(codes, Words{}), planes[c] + kPixels / 2);
  }
}

// Packing saturates, so nothing needs a clamp.
ONEPASS_INLINE Words entries_of(const float* light) {
  const auto half = [](const float* values) {
    return _mm512_srai_epi32(_mm512_loadu_si512(values), ByteResponses::kDroppedBits);
  };
  return _mm512_packus_epi32(half(light), half(light + kPixels / 2));
}

// One step down each channel's tree, from nodes among the `kCount` that start at `kFirst`.
template <int kFirst, int kCount>
ONEPASS_INLINE void descend(const ByteResponses& responses, const Words (&entries)[3],
                            Words (&nodes)[3]) {
  ONEPASS_UNROLL
  for (int c = 0; c < 3; ++c) {
    const Words bound = look_up<kCount>(&responses.tree[c][kFirst], nodes[c]);
    const Words left = _mm512_add_epi16(nodes[c], nodes[c]);
    const __mmask32 is_above = _mm512_cmpgt_epu16_mask(entries[c], bound);
    nodes[c] = _mm512_mask_add_epi16(left, is_above, left, _mm512_set1_epi16(1));
  }
}

ONEPASS_INLINE void encode(const ByteResponses& responses, const Rgb<const float*>& planes,
                           uint8_t* pixels) {
  const Words entries[3]{entries_of(planes[0]), entries_of(planes[1]), entries_of(planes[2])};
  const Words root = _mm512_set1_epi16(1);
  Words nodes[3]{root, root, root};
  descend<1, 1>(responses, entries, nodes);
  ONEPASS_UNROLL
  for (int level = 1; level < 5; ++level) {
    descend<0, 32>(responses, entries, nodes);
  }
  descend<32, 32>(responses, entries, nodes);
  descend<64, 64>(responses, entries, nodes);
  descend<128, 128>(responses, entries, nodes);
  const auto store = [&](ptrdiff_t index, Words leaves) {
    _mm256_storeu_epi8(pixels + index * kPixels, _mm512_cvtepi16_epi8(leaves));
  };
  store(0, reordered<to_pixels, 0>(nodes));
  store(1, reordered<to_pixels, 1>(nodes));
  store(2, reordered<to_pixels, 2>(nodes));
}

}  // namespace onepass::isp::avx512
