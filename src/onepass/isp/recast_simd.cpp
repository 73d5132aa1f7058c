// A row is split into planes a block at a time, so the math runs on full registers.
#include <array>
#include <bit>
#include <type_traits>

#include "onepass/core/lanes.h"
#include "onepass/isp/recast.h"

namespace onepass::isp {
namespace {

constexpr int kBlockPixels = 256;
constexpr float kWhite16 = 65535;

using Planes = Rgb<std::array<float, kBlockPixels>>;

template <typename T>
ONEPASS_INLINE void split(const T* __restrict source, int count,
                          [[maybe_unused]] const ByteResponses* __restrict responses,
                          Planes& __restrict planes) {
  ONEPASS_UNROLL
  for (ptrdiff_t pixel = 0; pixel < count; ++pixel) {
    ONEPASS_UNROLL
    for (int c = 0; c < 3; ++c) {
      const T value = source[3 * pixel + c];
      if constexpr (std::is_same_v<T, uint8_t>) {
        planes[c][pixel] = responses->linear[c][value];
      } else {
        planes[c][pixel] = std::is_same_v<T, float> ? value : value / kWhite16;
      }
    }
  }
}

template <typename T>
ONEPASS_INLINE void join(const Planes& __restrict planes, int count,
                         [[maybe_unused]] const ByteResponses* __restrict responses,
                         T* __restrict target) {
  ONEPASS_UNROLL
  for (ptrdiff_t pixel = 0; pixel < count; ++pixel) {
    ONEPASS_UNROLL
    for (int c = 0; c < 3; ++c) {
      const float value = planes[c][pixel];
      if constexpr (std::is_same_v<T, uint8_t>) {
        const size_t entry = std::bit_cast<uint32_t>(value) >> ByteResponses::kDroppedBits;
        target[3 * pixel + c] = responses->bytes[c][entry - ByteResponses::kFirstEntry];
      } else {
        target[3 * pixel + c] = static_cast<T>(value);
      }
    }
  }
}

// Ready for `join`. Written so that NaN, from absurd parameters, becomes black.
template <typename T, typename V>
ONEPASS_INLINE V storable(const V& value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  }
  const V bounded =
      select(ByteResponses::kDarkest < value, at_most(value, 1.0F), ByteResponses::kDarkest);
  return std::is_same_v<T, uint8_t> ? bounded : bounded * kWhite16 + 0.5F;
}

}  // namespace

template <CpuIsa kIsa, typename T>
void RecastLoops<kIsa, T>::row(const RecastConstants& constants, const ByteResponses* responses,
                               const Raster<T>& photo, int64_t row) {
  using V = Lanes<2>;
  const SensorMapping to_sensor(photo.width, photo.height);
  const V y = static_cast<float>(row) + 0.5F;
  alignas(64) Planes planes{};
  for (int64_t first = 0; first < photo.width; first += kBlockPixels) {
    const int count =
        photo.width - first < kBlockPixels ? static_cast<int>(photo.width - first) : kBlockPixels;
    T* block = photo.data + 3 * (row * photo.width + first);
    split(block, count, responses, planes);
    for (int pixel = 0; pixel < count; pixel += V::kCount) {
      const auto position = to_sensor(V::numbers() + (static_cast<float>(first + pixel) + 0.5F), y);
      Rgb<V> rgb{V::load(&planes[0][pixel]), V::load(&planes[1][pixel]),
                 V::load(&planes[2][pixel])};
      if constexpr (std::is_same_v<T, uint8_t>) {
        rgb = relit(constants, rgb, position);
      } else {
        rgb = recast_pixel(constants, rgb, position);
      }
      ONEPASS_UNROLL
      for (int c = 0; c < 3; ++c) {
        storable<T>(rgb[c]).store(&planes[c][pixel]);
      }
    }
    join(planes, count, responses, block);
  }
}

template struct RecastLoops<kThisIsa, uint8_t>;
template struct RecastLoops<kThisIsa, uint16_t>;
template struct RecastLoops<kThisIsa, float>;

}  // namespace onepass::isp
