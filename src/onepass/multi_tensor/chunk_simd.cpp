#include "onepass/multi_tensor/chunk_simd.h"

#include <array>

#include "onepass/core/lanes.h"
#include "onepass/multi_tensor/rules.h"

namespace onepass::multi_tensor {

template <CpuIsa kIsa>
float ChunkLoops<kIsa>::sum_of_squares(const FlatView<void>& chunk) {
  // Separate sums, or each multiply-add would wait for the one before.
  constexpr int kSums = 4;
  return with_element_type(chunk.dtype, [&]<typename T>(T) {
    const T* values = chunk.as<T>();
    const int size = static_cast<int>(chunk.size);
    std::array<Lanes, kSums> sums{};
    int done = 0;
    for (; size - done >= kSums * kLanes; done += kSums * kLanes) {
      ONEPASS_UNROLL
      for (int sum = 0; sum < kSums; ++sum) {
        const Lanes value = load(values + (done + sum * kLanes));
        sums[sum] += value * value;
      }
    }
    for (; done < size; done += kLanes) {
      const Lanes value = load(values + done, size - done);
      sums[0] += value * value;
    }
    return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  });
}

template <CpuIsa kIsa>
bool ChunkLoops<kIsa>::multiply(const FlatView<void>& in, float factor, const FlatView<void>& out) {
  return with_element_type(in.dtype, [&]<typename T>(T) {
    const T* source = in.as<T>();
    T* target = out.as<T>();
    const int size = static_cast<int>(in.size);
    Lanes largest = 0.0F;
    for (int done = 0; done < size; done += kLanes) {
      // Padding turns to NaN only under a factor that spoils every real element too.
      const Lanes product = load(source + done, size - done) * factor;
      largest = larger_magnitude(largest, product);
      store(target + done, product, size - done);
    }
    bool all_finite = true;
    for (int lane = 0; lane < kLanes; ++lane) {
      all_finite = all_finite && stays_finite<T>(largest.raw[lane]);
    }
    return all_finite;
  });
}

template struct ChunkLoops<kThisIsa>;

}  // namespace onepass::multi_tensor
