// The steps of row_steps.h and pick_steps.h on the GPU.
#include "block_team.cuh"
#include "onepass/distillation/pick_steps.h"

namespace onepass::losses {

template <typename Step>
void run_row_step(const CudaContext& context, const Step& step) {
  run_teams(context, step.tasks(), step);
}

template void run_row_step(const CudaContext&, const FinishDivergence&);
template void run_row_step(const CudaContext&, const FindDivergenceCoefficients&);
template void run_row_step(const CudaContext&, const ShareScale&);
template void run_row_step(const CudaContext&, const FinishStatistics&);
template void run_row_step(const CudaContext&, const TakePicks&);
template void run_row_step(const CudaContext&, const FinishPicks&);
template void run_row_step(const CudaContext&, const FindPickCoefficients&);
template void run_row_step(const CudaContext&, const PlacePicks&);

}  // namespace onepass::losses
