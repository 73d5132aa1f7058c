// The kernels of tokens.h and numbers.h on the CPU.
#include "onepass/losses/token_steps.h"

namespace onepass::losses {

template <typename Step>
void run_step(const CpuContext& context, const Step& step) {
  const TeamStep<Step> for_teams{step};
  run_teams(context, for_teams.tasks(), for_teams);
}

template void run_step(const CpuContext&, const CountTokens&);
template void run_step(const CpuContext&, const AssignRows&);
template void run_step(const CpuContext&, const ChooseUnit&);
template void run_step(const CpuContext&, const ScaleUnit&);
template void run_step(const CpuContext&, const TakeFingerprint&);
template void run_step(const CpuContext&, const DescribeShard&);
template void run_step(const CpuContext&, const MergeShards&);
template void run_step(const CpuContext&, const ReadNumbers&);
template void run_step(const CpuContext&, const AddNumberSlopes&);
template void run_step(const CpuContext&, const FinishNumberSlopes&);

}  // namespace onepass::losses
