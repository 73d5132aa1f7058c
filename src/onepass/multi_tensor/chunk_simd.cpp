#include "onepass/multi_tensor/chunk_simd.h"

#include "onepass/core/lanes.h"
#include "onepass/multi_tensor/rules.h"

namespace onepass::multi_tensor {

template <CpuIsa kIsa>
float ChunkLoops<kIsa>::sum_of_squares(const FlatView<void>& chunk) {
  return with_element_type(chunk.dtype, [&]<typename T>(T) {
    const T* values = chunk.as<T>();
    LaneSum sum;
    for_each_lanes(static_cast<int>(chunk.size), [&]<typename V>(const V&, int offset, auto count) {
      const V value = V::load(values + offset, count);
      sum += value * value;
    });
    return sum.total();
  });
}

template <CpuIsa kIsa>
bool ChunkLoops<kIsa>::multiply(const FlatView<void>& in, float factor, const FlatView<void>& out) {
  return with_element_type(in.dtype, [&]<typename T>(T) {
    const T* source = in.as<T>();
    T* target = out.as<T>();
    simd::Floats largest{};
    for_each_lanes(static_cast<int>(in.size), [&]<typename V>(const V&, int offset, auto count) {
      // Padding turns to NaN only under a factor that spoils every real element too.
      const V product = V::load(source + offset, count) * factor;
      ONEPASS_UNROLL
      for (const simd::Floats& part : product.raw) {
        largest = simd::larger_magnitude(largest, part);
      }
      product.store(target + offset, count);
    });
    bool all_finite = true;
    for (int lane = 0; lane < simd::kWidth; ++lane) {
      all_finite = all_finite && stays_finite<T>(largest[lane]);
    }
    return all_finite;
  });
}

template struct ChunkLoops<kThisIsa>;

}  // namespace onepass::multi_tensor
