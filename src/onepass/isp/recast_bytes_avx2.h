// Look-ups in ByteResponses that fill a register as they go, which saves a store for each value.
// AVX2's gathers would be simpler, but are slower than even one look-up and store at a time.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>
#include <utility>

#include "onepass/core/macros.h"

namespace onepass::isp::avx2 {

// Eight values of `table`, by every third byte.
template <int... kLanes>
ONEPASS_INLINE __m256 look_up_light(const float* table, const uint8_t* bytes,
                                    std::integer_sequence<int, kLanes...> /*lanes*/) {
  __m256 light = _mm256_setzero_ps();
  ((light = _mm256_blend_ps(light, _mm256_broadcast_ss(table + bytes[ptrdiff_t{3} * kLanes]),
                            1 << kLanes)),
   ...);
  return light;
}

// The 16 bytes that `byte_of` gives for the values from `kFirst` on.
template <int kFirst, typename ByteOf, int... kLanes>
ONEPASS_INLINE void store_bytes(const ByteOf& byte_of, uint8_t* values,
                                std::integer_sequence<int, kLanes...> /*lanes*/) {
  __m128i bytes = _mm_setzero_si128();
  ((bytes = _mm_insert_epi8(bytes, byte_of(kFirst + kLanes), kLanes)), ...);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(values + kFirst), bytes);
}

}  // namespace onepass::isp::avx2
