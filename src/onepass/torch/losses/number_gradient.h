// The gradient of a loss's numbers, such as a learnt logit_scale.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "onepass/losses/numbers.h"
#include "onepass/losses/tokens.h"
#include "onepass/torch/losses/collectives.h"
#include "onepass/torch/losses/settings.h"
#include "onepass/torch/ownership.h"

namespace onepass::ops {

// `add_slopes(per_row)` must run AddNumberSlopes once over each of the logits of that many rows.
template <typename AddSlopes>
void find_number_gradient(Call& call, const LossSettings& settings, const at::Tensor& numbers,
                          int64_t rows, const Result& gradient, const AddSlopes& add_slopes) {
  const Result slopes =
      call.result({rows, sizeof(losses::NumberSlopes) / sizeof(double)}, at::kDouble);
  slopes.tensor().zero_();
  auto* per_row = slopes.data<losses::NumberSlopes>();
  add_slopes(per_row);
  const losses::FinishNumberSlopes finish{
      per_row, rows, call.read_floats<losses::GivenNumbers>(numbers), settings.softcap.has_value(),
      gradient.data<losses::GivenNumbers>()};
  call.run([&](const auto& context) { losses::run_step(context, finish); });
  if (settings.is_sharded()) {
    sum_over_ranks(settings.group, gradient.tensor());
  }
}

}  // namespace onepass::ops
