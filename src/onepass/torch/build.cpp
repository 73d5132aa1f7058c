#include "onepass/torch/build.h"

#include "onepass/losses/fused_head.h"

namespace onepass::ops {

bool has_cuda_kernels() {
#ifdef ONEPASS_WITH_CUDA
  return true;
#else
  return false;
#endif
}

bool has_fused_head([[maybe_unused]] c10::Device device) {
#ifdef ONEPASS_WITH_CUDA
  return device.is_cuda() && losses::can_fuse_head(device.index());
#else
  return false;
#endif
}

}  // namespace onepass::ops
