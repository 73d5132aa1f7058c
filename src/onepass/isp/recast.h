// Turns a photo into the one that another camera and frame, with no vignetting, would have taken:
// the inverse and the forward model in one pass over pixels as files store them. For the CPU alone.
#pragma once

#include <array>
#include <cstdint>

#include "onepass/core/context.h"
#include "onepass/isp/recast_math.h"

namespace onepass::isp {

// For each channel, the camera model's value that each byte stands for. They must not fall.
using ByteLevels = Rgb<std::array<float, 256>>;

// Interleaved RGB with no gap between rows. T is uint8_t, uint16_t or float.
template <typename T>
struct Raster {
  T* data;
  int64_t width, height;
  const ByteLevels* levels = nullptr;  // for bytes that are not 255 times the model's values
};

// In place. Floats outside [0, 1] pass both responses unchanged, and a pixel that is not finite
// stays as it is.
template <typename T>
void recast(const CpuContext& context, const RecastConstants& constants, const Raster<T>& photo);

// For bytes, looking the two responses up is several times as fast as evaluating them.
struct ByteResponses {
  // A linear value's entry is its exponent and the top of its mantissa, so black is as finely
  // divided as the eye needs.
  static constexpr int kDroppedBits = 14;
  static constexpr float kDarkest = 0x1p-28F;
  static constexpr uint32_t kFirstEntry = (127U - 28U) << (23 - kDroppedBits);
  // They go on past white, as far as 16 bits count, so that saturating is all the clamp they need.
  static constexpr uint32_t kEntries = (1U << 16) - kFirstEntry;

  Rgb<std::array<float, 256>> linear;
  Rgb<std::array<uint8_t, kEntries>> bytes;

  // The same, small enough for AVX-512's registers. A code is the entry of a value plus kDarkest,
  // with two more bits.
  static constexpr int kCodeDroppedBits = kDroppedBits - 2;
  Rgb<std::array<uint16_t, 256>> linear_codes;
  // A search tree over entries, which here start at kFirstEntry. One above node n's goes on to node
  // 2n + 1, and ends at 256 + its byte.
  Rgb<std::array<uint16_t, 256>> tree;
};

template <CpuIsa kIsa, typename T>
struct RecastLoops {
  static void row(const RecastConstants& constants, const ByteResponses* responses,
                  const Raster<T>& photo, int64_t row);
};

}  // namespace onepass::isp
