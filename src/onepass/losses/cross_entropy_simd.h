// Cross-entropy's CPU loops over one segment of a row that is not ignored.
#pragma once

#include "onepass/core/cpu_isa.h"
#include "onepass/core/index.h"
#include "onepass/losses/cross_entropy.h"
#include "onepass/losses/logit_math.h"

namespace onepass::losses {

// `target` is where CrossEntropyInputs::locate finds it.
template <CpuIsa kIsa>
struct CrossEntropyLoops {
  static RowSummary summarize(const CrossEntropyInputs& inputs, Segment segment, int target);
  static void write_gradient(const CrossEntropyInputs& inputs, Segment segment, int target,
                             const LogitGradient& gradient, const RowsView<void>& grad_logits);
};

}  // namespace onepass::losses
