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

template <CpuIsa kIsa>
void ChunkLoops<kIsa>::adam(const AdamChunk& chunk, const AdamUpdate& update) {
  with_element_type(chunk.parameter.dtype, [&]<typename T>(T) {
    const auto length = static_cast<int>(chunk.parameter.size);
    for_each_lanes(length, [&]<typename V>(const V&, int offset, auto count) {
      const auto at = [&](const FlatView<void>& part) { return part.as<T>() + offset; };
      const AdamValues<V> next =
          update(AdamValues<V>{V::load(at(chunk.parameter), count), V::load(at(chunk.mean), count),
                               V::load(at(chunk.mean_square), count)},
                 V::load(at(chunk.gradient), count));
      next.parameter.store(at(chunk.parameter), count);
      next.mean.store(at(chunk.mean), count);
      next.mean_square.store(at(chunk.mean_square), count);
    });
  });
}

template struct ChunkLoops<kThisIsa>;

}  // namespace onepass::multi_tensor
