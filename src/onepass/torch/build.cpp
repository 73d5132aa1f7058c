#include "onepass/torch/build.h"

namespace onepass::ops {

bool has_cuda_kernels() {
#ifdef ONEPASS_WITH_CUDA
  return true;
#else
  return false;
#endif
}

}  // namespace onepass::ops
