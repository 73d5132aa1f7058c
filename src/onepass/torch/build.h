// What this build of the operators holds.
#pragma once

namespace onepass::ops {

bool has_cuda_kernels();

}  // namespace onepass::ops
