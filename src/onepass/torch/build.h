// What this build of the operators holds.
#pragma once

#include <c10/core/Device.h>

namespace onepass::ops {

bool has_cuda_kernels();

// Whether a bfloat16 head on this device has its softmax inside its product.
bool has_fused_head(c10::Device device);

}  // namespace onepass::ops
