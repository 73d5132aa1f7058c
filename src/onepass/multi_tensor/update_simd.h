// The optimisers' CPU loop over one chunk.
#pragma once

#include "onepass/core/cpu_isa.h"
#include "onepass/multi_tensor/update_math.h"

namespace onepass::multi_tensor {

template <CpuIsa kIsa>
struct UpdateLoops {
  // `steps` counts this one.
  static void advance(const UpdateSettings& settings, const UpdateChunk& chunk, float steps);
};

}  // namespace onepass::multi_tensor
