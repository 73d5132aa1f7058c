#include "onepass/torch/losses/head_arguments.h"

#include <ATen/autocast_mode.h>

#include "onepass/torch/checks.h"

namespace onepass::ops {

void check_head(const char* op, const HeadNames& names, const Tensor& input, const Tensor& weight,
                const OptionalTensor& bias) {
  Argument(op, names.input, input)
      .is_float()
      .has_shape(input.dim() >= 1 && input.sym_size(-1) >= 1, "[..., hidden], with 1 or more");
  Argument(op, names.weight, weight)
      .is_float()
      .is_on(input.device(), names.input)
      .has_shape(
          weight.dim() == 2 && weight.sym_size(0) >= 1 && weight.sym_size(1) == input.sym_size(-1),
          "[classes, ", input.sym_size(-1), "], with 1 or more: ", names.input, " has shape ",
          input.sym_sizes());
  if (bias.has_value()) {
    const SymInt classes = weight.sym_size(0);
    Argument(op, names.bias, *bias)
        .is_float()
        .is_on(input.device(), names.input)
        .has_shape(bias->sym_sizes().equals({classes}), "[", classes, "]: one for each row of ",
                   names.weight);
  }
}

LossArguments HeadArguments::check(const LossSettings& settings) const {
  const char* name = HeadArguments::name(settings);
  check_head(name, {"input", "linear_weight", "linear_bias"}, input, linear_weight, linear_bias);
  const SymInt classes = linear_weight.sym_size(0);
  LossArguments args(name, settings, input, classes, target, weight, numbers, shift);
  if (token_weight.has_value()) {
    Argument(name, "token_weight", *token_weight)
        .is_real()
        .is_on(input.device(), "input")
        .has_shape(token_weight->sym_sizes().equals(target.sym_sizes()), target.sym_sizes(),
                   " like target");
  }
  if (normalizer.has_value()) {
    Argument(name, "normalizer", *normalizer).is_real().is_single().is_on(input.device(), "input");
  }
  return args;
}

at::ScalarType product_precision(const char* op, const Tensor& input, const char* weight_name,
                                 const Tensor& weight) {
  const at::DeviceType device = input.is_cuda() ? at::kCUDA : at::kCPU;
  const bool is_autocast = at::autocast::is_autocast_enabled(device);
  if (!is_autocast && input.scalar_type() != at::kFloat) {
    Argument(op, weight_name, weight)
        .has_dtype({input.scalar_type()}, "that of the hidden states, or else autocast");
  }
  if (!input.is_cuda()) {
    return at::kFloat;
  }
  return is_autocast ? at::autocast::get_autocast_dtype(device) : input.scalar_type();
}

RowCount HeadArguments::rows(const Tensor& count, const LossArguments& args) const {
  return read_count(count, target.numel(), args.tokens().expect_int());
}

losses::Labels HeadArguments::read_labels(Call& call, const LossArguments& args) const {
  losses::Labels labels = args.read_labels(call);
  if (token_weight.has_value()) {
    labels.token_weights = call.read_floats(*token_weight);
  }
  if (normalizer.has_value()) {
    labels.normalizer = call.read_floats(*normalizer);
  }
  return labels;
}

}  // namespace onepass::ops
