// The optimisers' CPU loop over one chunk whose state is partly in bytes.
#pragma once

#include "onepass/core/cpu_isa.h"
#include "onepass/multi_tensor/packed_math.h"

namespace onepass::multi_tensor {

template <CpuIsa kIsa>
struct PackedLoops {
  // `steps` counts this one.
  static void advance(const UpdateSettings& settings, const PackedChunk& chunk, float steps);
};

}  // namespace onepass::multi_tensor
