// The linear loss's tensors, and their checks.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "onepass/torch/fields.h"
#include "onepass/torch/losses/head_rows.h"
#include "onepass/torch/losses/settings.h"

namespace onepass::ops {

// Of a head's arguments, for errors.
struct HeadNames {
  const char *input, *weight, *bias;
};

void check_head(const char* op, const HeadNames& names, const Tensor& input, const Tensor& weight,
                const OptionalTensor& bias);

// The dtype of the products' operands. Float32 hidden states widen a half-precision head.
at::ScalarType product_precision(const char* op, const Tensor& input, const char* weight_name,
                                 const Tensor& weight);

struct HeadArguments {
  ONEPASS_FIELDS((Tensor, input), (Tensor, linear_weight), (OptionalTensor, linear_bias),
                 (Tensor, target), (OptionalTensor, weight), (OptionalTensor, token_weight),
                 (OptionalTensor, normalizer), (OptionalTensor, numbers), (int64_t, shift));

  static const char* name(const LossSettings& settings) {
    return settings.logprobs ? "losses.linear_token_logprobs" : "losses.linear_cross_entropy";
  }

  [[nodiscard]] LossArguments check(const LossSettings& settings) const;
  // `count` is the result of count_rows.
  [[nodiscard]] RowCount rows(const at::Tensor& count, const LossArguments& args) const;
  [[nodiscard]] losses::Labels read_labels(Call& call, const LossArguments& args) const;
};

}  // namespace onepass::ops
