// A program's passes over one segment of a row that is not dropped, on the CPU.
#pragma once

#include "onepass/core/cpu_isa.h"
#include "onepass/core/index.h"

namespace onepass::losses {

// Short enough for the first cache, and for its float32 sums to stay accurate.
inline constexpr int kHeldLogits = 4096;

template <CpuIsa kIsa, typename Program>
struct RowLoops {
  static Program::First find_first(const Program& program, Segment segment);
  static Program::Second find_second(const Program& program, Segment segment);
  static void write_gradient(const Program& program, Segment segment);
};

}  // namespace onepass::losses
