#include "onepass/multi_tensor/packed_simd.h"

#include <cstring>

#include "onepass/core/lanes.h"

namespace onepass::multi_tensor {
namespace {

using Bytes = uint8_t __attribute__((vector_size(simd::kWidth)));

ONEPASS_INLINE simd::Bits load_top_bytes(const uint8_t* source) {
#ifdef __AVX512F__
  return std::bit_cast<simd::Bits>(_mm512_cvtepu8_epi32(simd::load_unaligned<__m128i>(source)))
         << 24;
#elif defined(__AVX2__)
  return std::bit_cast<simd::Bits>(_mm256_cvtepu8_epi32(_mm_loadu_si64(source))) << 24;
#elif defined(__aarch64__)
  // An index past the table's end gives 0.
  constexpr uint32x4_t kPlaces{0x00FFFFFF, 0x01FFFFFF, 0x02FFFFFF, 0x03FFFFFF};
  const uint32x4_t bytes = vdupq_n_u32(simd::load_unaligned<uint32_t>(source));
  return vreinterpretq_u32_u8(
      vqtbl1q_u8(vreinterpretq_u8_u32(bytes), vreinterpretq_u8_u32(kPlaces)));
#else
  return __builtin_convertvector(simd::load_unaligned<Bytes>(source), simd::Bits) << 24;
#endif
}

ONEPASS_INLINE void store_top_bytes(uint8_t* target, simd::Bits words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i tops =
      _mm256_shuffle_epi8(std::bit_cast<__m256i>(words), _mm256_set1_epi32(0x0F0B0703));
  _mm_storeu_si64(
      target, _mm_unpacklo_epi32(_mm256_castsi256_si128(tops), _mm256_extracti128_si256(tops, 1)));
#elif defined(__aarch64__)
  const uint8x8_t tops = vqtbl1_u8(vreinterpretq_u8_u32(words), vcreate_u8(0x0F0B0703));
  std::memcpy(target, &tops, simd::kWidth);
#else
  const auto bytes = __builtin_convertvector(words >> 24, Bytes);
  std::memcpy(target, &bytes, sizeof bytes);
#endif
}

// A whole block, in as many registers as that takes.
struct Block {
  using Value = NarrowLanes;
  using Bits = simd::Bits;
  static constexpr int kCount = kBlockElements / simd::kWidth;
  using Values = std::array<Value, kCount>;
  using Words = std::array<Bits, kCount>;

  int first;

  ONEPASS_INLINE static Bits places_in_block(int own) {
    return __builtin_convertvector(simd::numbers(), Bits) +
           static_cast<uint32_t>(own * simd::kWidth);
  }
  [[nodiscard]] ONEPASS_INLINE Bits run(uint32_t start, int own) const {
    return places_in_block(own) / Dither::kRun + (start + first) / Dither::kRun;
  }
  ONEPASS_INLINE static Bits place(int own) { return places_in_block(own) % Dither::kRun; }

  template <typename T>
  ONEPASS_INLINE Values load(const T* source) const {
    Values values;
    ONEPASS_UNROLL
    for (int own = 0; own < kCount; ++own) {
      values[own] = Value::load(source + offset(own));
    }
    return values;
  }
  template <typename T>
  ONEPASS_INLINE void store(T* target, const Values& values) const {
    ONEPASS_UNROLL
    for (int own = 0; own < kCount; ++own) {
      values[own].store(target + offset(own));
    }
  }

  ONEPASS_INLINE Words load_bytes(const void* source) const {
    Words words;
    ONEPASS_UNROLL
    for (int own = 0; own < kCount; ++own) {
      words[own] = load_top_bytes(static_cast<const uint8_t*>(source) + offset(own));
    }
    return words;
  }
  ONEPASS_INLINE void store_bytes(void* target, const Words& words) const {
    ONEPASS_UNROLL
    for (int own = 0; own < kCount; ++own) {
      store_top_bytes(static_cast<uint8_t*>(target) + offset(own), words[own]);
    }
  }

  ONEPASS_INLINE uint32_t load_scale(const uint8_t* scales) const {
    return scales[first / kBlockElements];
  }
  ONEPASS_INLINE void store_scale(uint8_t* scales, uint32_t scale) const {
    scales[first / kBlockElements] = static_cast<uint8_t>(scale);
  }

  ONEPASS_INLINE static uint32_t largest_lane(Bits bits) {
#ifdef __AVX512F__
    return _mm512_reduce_max_epu32(std::bit_cast<__m512i>(bits));
#elif defined(__AVX2__)
    const auto all = std::bit_cast<__m256i>(bits);
    const __m128i four =
        _mm_max_epu32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
    const __m128i two = _mm_max_epu32(four, _mm_unpackhi_epi64(four, four));
    return _mm_cvtsi128_si32(_mm_max_epu32(two, _mm_srli_epi64(two, 32)));
#elif defined(__aarch64__)
    return vmaxvq_u32(bits);
#else
    return larger(larger<uint32_t>(bits[0], bits[1]), larger<uint32_t>(bits[2], bits[3]));
#endif
  }
  ONEPASS_INLINE static uint32_t largest_in_block(uint32_t of_part) { return of_part; }

 private:
  [[nodiscard]] ONEPASS_INLINE ptrdiff_t offset(int own) const {
    return first + own * simd::kWidth;
  }
};

// The chunk must be of whole blocks.
template <typename T, typename Update>
__attribute__((noinline)) void advance_blocks(const Update update, const PackedChunk chunk,
                                              float steps) {
  const PackedStep<Update> step(update, steps);
  for (int first = 0; first < chunk.parameter.size; first += kBlockElements) {
    step.template advance<T>(chunk, Block{first});
  }
}

// A tensor's last elements, copied into a block of zeros.
class PaddedBlock {
 public:
  void* fill(const void* source, int first, int count, size_t element_bytes) {
    source_offset_ = first * element_bytes;
    size_ = count * element_bytes;
    return std::memcpy(elements_.data(), static_cast<const char*>(source) + source_offset_, size_);
  }
  void copy_back(void* source) const {
    std::memcpy(static_cast<char*>(source) + source_offset_, elements_.data(), size_);
  }

 private:
  alignas(float) std::array<char, kBlockElements * sizeof(float)> elements_{};
  size_t source_offset_ = 0, size_ = 0;
};

template <typename T, typename Update>
void advance_chunk(const Update& update, PackedChunk chunk, float steps) {
  const auto left = static_cast<int>(chunk.parameter.size % kBlockElements);
  const auto whole = static_cast<int>(chunk.parameter.size -= left);
  advance_blocks<T>(update, chunk, steps);
  if (left == 0) {
    return;
  }
  PaddedBlock parameter;
  PaddedBlock gradient;
  std::array<PaddedBlock, Update::kStates> states;
  PackedChunk last = chunk;
  last.start += whole;
  last.parameter.size = kBlockElements;
  last.parameter.data = parameter.fill(chunk.parameter.data, whole, left, sizeof(T));
  last.gradient = gradient.fill(chunk.gradient, whole, left, sizeof(T));
  for (int state = 0; state < Update::kStates; ++state) {
    last.states[state] =
        states[state].fill(chunk.states[state], whole, left, Update::state_bytes(state));
  }
  for (int moment = 0; moment < Update::kScales; ++moment) {
    last.scales[moment] += whole / kBlockElements;
  }
  advance_blocks<T>(update, last, steps);
  parameter.copy_back(chunk.parameter.data);
  for (int state = 0; state < Update::kStates; ++state) {
    states[state].copy_back(chunk.states[state]);
  }
}

}  // namespace

template <CpuIsa kIsa>
void PackedLoops<kIsa>::advance(const UpdateSettings& settings, const PackedChunk& chunk,
                                float steps) {
  with_packed_update(settings, [&]<typename Update>(const Update& update) {
    with_element_type(chunk.parameter.dtype, [&]<typename T>(T) {
      if constexpr (Update::template kTakes<T>) {
        advance_chunk<T>(update, chunk, steps);
      }
    });
  });
}

template struct PackedLoops<kThisIsa>;

}  // namespace onepass::multi_tensor
