// The steps of row_steps.h and pick_steps.h on the CPU.
#include "onepass/distillation/pick_steps.h"

namespace onepass::losses {

template <typename Step>
void run_row_step(const CpuContext& context, const Step& step) {
  run_teams(context, step.tasks(), step);
}

template void run_row_step(const CpuContext&, const FinishDivergence&);
template void run_row_step(const CpuContext&, const FindDivergenceCoefficients&);
template void run_row_step(const CpuContext&, const ShareScale&);
template void run_row_step(const CpuContext&, const FinishStatistics&);
template void run_row_step(const CpuContext&, const TakePicks&);
template void run_row_step(const CpuContext&, const FinishPicks&);
template void run_row_step(const CpuContext&, const FindPickCoefficients&);
template void run_row_step(const CpuContext&, const PlacePicks&);

}  // namespace onepass::losses
