// The regulariser on the GPU. Its tables are so small that one team does it all.
#include "block_team.cuh"
#include "onepass/isp/regularizer_steps.h"

namespace onepass::isp {

void regularizer_forward(const CudaContext& context, const RegularizerInputs& inputs, float* loss) {
  run_teams(context, 1, RegularizerForward{inputs, loss});
}

void regularizer_backward(const CudaContext& context, const RegularizerInputs& inputs,
                          const float* upstream, const RegularizerGradients& gradients) {
  run_teams(context, 1, RegularizerBackward{inputs, upstream, gradients});
}

}  // namespace onepass::isp
