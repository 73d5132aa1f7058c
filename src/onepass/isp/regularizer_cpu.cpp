// The regulariser on the CPU. Its tables are so small that one team does it all.
#include "onepass/isp/regularizer_steps.h"

namespace onepass::isp {

void regularizer_forward(const CpuContext& context, const RegularizerInputs& inputs, float* loss) {
  run_teams(context, 1, RegularizerForward{inputs, loss});
}

void regularizer_backward(const CpuContext& context, const RegularizerInputs& inputs,
                          const float* upstream, const RegularizerGradients& gradients) {
  run_teams(context, 1, RegularizerBackward{inputs, upstream, gradients});
}

}  // namespace onepass::isp
