// Cross-entropy's CPU loops over one segment of a row that is not ignored.
#pragma once

#include "onepass/core/cpu_isa.h"
#include "onepass/core/index.h"
#include "onepass/losses/cross_entropy.h"
#include "onepass/losses/cross_entropy_math.h"

namespace onepass::losses {

template <CpuIsa kIsa>
struct CrossEntropyLoops {
  static RowSummary summarize(const CrossEntropyInputs& inputs, Segment segment);
  static void write_gradient(const CrossEntropyInputs& inputs, Segment segment,
                             const RowGradient& gradient, const RowsView<void>& grad_logits);
};

}  // namespace onepass::losses
