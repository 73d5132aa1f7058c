#include "onepass/torch/losses/head_arguments.h"

#include <ATen/autocast_mode.h>

#include "onepass/torch/checks.h"

namespace onepass::ops {

LossArguments HeadArguments::check(const LossSettings& settings) const {
  const char* name = HeadArguments::name(settings);
  Argument(name, "input", input)
      .is_float()
      .has_shape(input.dim() >= 1 && input.sym_size(-1) >= 1, "[..., hidden], with 1 or more");
  Argument(name, "linear_weight", linear_weight)
      .is_float()
      .is_on(input.device(), "input")
      .has_shape(linear_weight.dim() == 2 && linear_weight.sym_size(0) >= 1 &&
                     linear_weight.sym_size(1) == input.sym_size(-1),
                 "[classes, ", input.sym_size(-1), "], with 1 or more: input has shape ",
                 input.sym_sizes());
  const SymInt classes = linear_weight.sym_size(0);
  if (linear_bias.has_value()) {
    Argument(name, "linear_bias", *linear_bias)
        .is_float()
        .is_on(input.device(), "input")
        .has_shape(linear_bias->sym_sizes().equals({classes}), "[", classes,
                   "]: one for each row of linear_weight");
  }
  LossArguments args(name, settings, input, classes, target, weight, numbers, shift);
  const auto check_real = [&](const char* argument, const Tensor& tensor) {
    return Argument(name, argument, tensor)
        .has_dtype({at::kFloat, at::kBFloat16, at::kHalf, at::kDouble, at::kLong, at::kInt,
                    at::kShort, at::kChar, at::kByte, at::kBool},
                   "real numbers");
  };
  if (token_weight.has_value()) {
    check_real("token_weight", *token_weight)
        .is_on(input.device(), "input")
        .has_shape(token_weight->sym_sizes().equals(target.sym_sizes()), target.sym_sizes(),
                   " like target");
  }
  if (normalizer.has_value()) {
    check_real("normalizer", *normalizer).is_single().is_on(input.device(), "input");
  }
  return args;
}

at::ScalarType HeadArguments::precision(const LossSettings& settings) const {
  const at::DeviceType device = input.is_cuda() ? at::kCUDA : at::kCPU;
  const bool is_autocast = at::autocast::is_autocast_enabled(device);
  if (!is_autocast) {
    Argument(name(settings), "linear_weight", linear_weight)
        .has_dtype({input.scalar_type()}, "that of input, or else autocast");
  }
  if (!input.is_cuda()) {
    return at::kFloat;
  }
  return is_autocast ? at::autocast::get_autocast_dtype(device) : input.scalar_type();
}

RowCount HeadArguments::rows(const Tensor& count, const LossArguments& args) const {
  Argument("count_rows", "count", count)
      .has_dtype({at::kLong}, "int64")
      .is_on(at::kCPU, "its result")
      .is_single();
  const int64_t rows = *count.const_data_ptr<int64_t>();
  const int64_t tokens = args.tokens().expect_int();
  if (rows == target.numel()) {
    return {rows, false};
  }
  TORCH_CHECK_VALUE(rows >= kUnknownCount && rows <= tokens, "onepass: count is ", rows,
                    ", expected the result of count_rows");
  return {rows == kUnknownCount ? tokens : rows, true};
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
