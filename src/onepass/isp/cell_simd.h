// The controller's CPU loops over one run of cells.
#pragma once

#include "onepass/core/cpu_isa.h"
#include "onepass/isp/cell_math.h"

namespace onepass::isp {

struct CellTask {
  const ImageView& rgb;
  const CellGrid& grid;
  CellRun run;
  CellWeights weights;
};

template <CpuIsa kIsa>
struct CellLoops {
  static CellSums forward(const CellTask& task);
  static CellGradients backward(const CellTask& task, const CellSums& deltas);
};

}  // namespace onepass::isp
