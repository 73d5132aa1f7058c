// The multi-tensor CPU loops over one chunk.
#pragma once

#include "onepass/core/array_view.h"
#include "onepass/core/cpu_isa.h"
#include "onepass/multi_tensor/rules.h"

namespace onepass::multi_tensor {

template <CpuIsa kIsa>
struct ChunkLoops {
  static float sum_of_squares(const FlatView<void>& chunk);
  static LargestMagnitude largest_magnitude(const FlatView<void>& chunk);
  // Returns whether every result is finite. `out` may be `in`.
  static bool multiply(const FlatView<void>& in, float factor, const FlatView<void>& out);
};

}  // namespace onepass::multi_tensor
