#include "onepass/multi_tensor/chunk_simd.h"

#include "onepass/core/lanes.h"

namespace onepass::multi_tensor {
namespace {

class LaneMagnitudes {
 public:
  template <typename V>
  ONEPASS_INLINE void add(const V& values) {
    ONEPASS_UNROLL
    for (const simd::Floats& part : values.raw) {
      largest_ = simd::larger_magnitude(largest_, part);
    }
  }

  [[nodiscard]] ONEPASS_INLINE LargestMagnitude total() const {
    LargestMagnitude total{};
    for (int lane = 0; lane < simd::kWidth; ++lane) {
      total = total + LargestMagnitude::of(largest_[lane]);
    }
    return total;
  }

 private:
  simd::Floats largest_{};
};

template <typename In, typename Out>
bool multiply_elements(const In* source, float factor, Out* target, int length) {
  LaneMagnitudes largest;
  for_each_lanes(length, [&]<typename V>(const V&, int offset, auto count) {
    // Padding turns to NaN only under a factor that spoils every real element too.
    const V product = V::load(source + offset, count) * factor;
    largest.add(product);
    product.store(target + offset, count);
  });
  return stays_finite<Out>(largest.total().value());
}

}  // namespace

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
LargestMagnitude ChunkLoops<kIsa>::largest_magnitude(const FlatView<void>& chunk) {
  return with_element_type(chunk.dtype, [&]<typename T>(T) {
    const T* values = chunk.as<T>();
    LaneMagnitudes largest;
    for_each_lanes(static_cast<int>(chunk.size), [&]<typename V>(const V&, int offset, auto count) {
      largest.add(V::load(values + offset, count));
    });
    return largest.total();
  });
}

template <CpuIsa kIsa>
bool ChunkLoops<kIsa>::multiply(const FlatView<void>& in, float factor, const FlatView<void>& out) {
  return with_element_type(in.dtype, [&]<typename In>(In) {
    return with_element_type(out.dtype, [&]<typename Out>(Out) {
      return multiply_elements(in.as<In>(), factor, out.as<Out>(), static_cast<int>(in.size));
    });
  });
}

template struct ChunkLoops<kThisIsa>;

}  // namespace onepass::multi_tensor
