// The fused head's strategies that keep the logits' gradient in factored form, and so need only an
// ordinary head's three products. factored_rows.h has the form.
#pragma once

#include <functional>

#include "onepass/torch/losses/head_cross_entropy.h"
#include "onepass/torch/losses/head_passes.h"

namespace onepass::ops {

// Where forward puts what it finds.
struct FactoredOutputs {
  losses::RowSummary* own_summaries;  // of this rank's classes
  losses::RowSummary* summaries;      // of all
  losses::Normalizers* normalizers;
};

// `finish_loss` makes the summaries of all classes and, unless the strategy chooses a unit, the
// normalizers.
void factored_forward(const HeadInputs& head, const HeadLabels& labels,
                      const FactoredOutputs& outputs, const std::function<void()>& finish_loss);

void factored_backward(const HeadInputs& head, const HeadLabels& labels,
                       const losses::GradientInputs& saved, const HeadGradients& gradients);

}  // namespace onepass::ops
