// The kernels of tokens.h and numbers.h on the GPU.
#include "block_team.cuh"
#include "onepass/losses/token_steps.h"

namespace onepass::losses {

template <typename Step>
void run_step(const CudaContext& context, const Step& step) {
  const TeamStep<Step> for_teams{step};
  run_teams(context, for_teams.tasks(), for_teams);
}

template void run_step(const CudaContext&, const CountTokens&);
template void run_step(const CudaContext&, const AssignRows&);
template void run_step(const CudaContext&, const ChooseUnit&);
template void run_step(const CudaContext&, const ScaleUnit&);
template void run_step(const CudaContext&, const TakeFingerprint&);
template void run_step(const CudaContext&, const DescribeShard&);
template void run_step(const CudaContext&, const MergeShards&);
template void run_step(const CudaContext&, const ReadNumbers&);
template void run_step(const CudaContext&, const AddNumberSlopes&);
template void run_step(const CudaContext&, const FinishNumberSlopes&);

}  // namespace onepass::losses
