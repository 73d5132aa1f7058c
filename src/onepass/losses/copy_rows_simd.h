// The CPU loop of copy_rows, over one segment.
#pragma once

#include "onepass/core/cpu_isa.h"
#include "onepass/core/index.h"
#include "onepass/losses/matrices.h"

namespace onepass::losses {

template <CpuIsa kIsa>
struct CopyLoops {
  static void copy_segment(const RowCopy& copy, Segment segment);
};

}  // namespace onepass::losses
