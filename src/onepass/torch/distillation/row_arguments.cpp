#include "onepass/torch/distillation/row_arguments.h"

#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "onepass/torch/checks.h"

namespace onepass::ops {

Wanted Head::wanted() const {
  if (!c10::GradMode::is_enabled()) {
    return {};
  }
  return {input.requires_grad(), linear_weight.requires_grad(),
          linear_bias.has_value() && linear_bias->requires_grad()};
}

LinearLayer Head::layer(at::ScalarType precision, int64_t classes) const {
  return {input, linear_weight.narrow(0, 0, classes),
          linear_bias.has_value() ? linear_bias->narrow(0, 0, classes) : Tensor(), precision,
          false};
}

losses::Levels Head::levels(double temperature) const {
  return {static_cast<float>(softcap.value_or(0)), static_cast<float>(logit_scale),
          static_cast<float>(temperature)};
}

void check_number(const char* op, const char* name, double value, bool is_right,
                  const char* wanted) {
  TORCH_CHECK_VALUE(is_right && std::isfinite(static_cast<float>(value)), "onepass.", op, ": ",
                    name, " is ", value, ", expected ", wanted);
}

void check_head(const char* op, const HeadArgumentNames& names, const Head& head) {
  check_head(op, names, head.input, head.linear_weight, head.linear_bias);
  const double cap = head.softcap.value_or(1);
  check_number(op, names.softcap, cap, static_cast<float>(cap) >= kSmallestNormal,
               "a finite number above 0, or None");
  check_number(op, names.logit_scale, head.logit_scale, true, "a finite number");
}

void check_needs_no_gradient(const char* op, const HeadNames& names, const Head& head) {
  Argument(op, names.input, head.input).needs_no_gradient();
  Argument(op, names.weight, head.linear_weight).needs_no_gradient();
  if (head.linear_bias.has_value()) {
    Argument(op, names.bias, *head.linear_bias).needs_no_gradient();
  }
}

void check_temperature(const char* op, double temperature) {
  check_number(op, "temperature", temperature,
               static_cast<float>(temperature) >= losses::kLeastTemperature,
               "a finite number above 0");
}

SymInt product_of(c10::SymIntArrayRef sizes) {
  SymInt product = 1;
  for (const SymInt& size : sizes) {
    product *= size;
  }
  return product;
}

Result zeros(const Call& call, c10::SymIntArrayRef sizes, at::ScalarType dtype, bool is_wanted) {
  Result result = call.result_if(is_wanted, sizes, dtype);
  if (call.has_data()) {
    result.tensor().zero_();
  }
  return result;
}

void KeptTokens::check(const char* op, c10::SymIntArrayRef token_shape, at::Device device) const {
  const auto check_place = [&](const Argument& argument, const Tensor& tensor) {
    argument.is_on(device, "input")
        .has_shape(tensor.sym_sizes().equals(token_shape), token_shape,
                   ": one for each vector of input");
  };
  if (target.has_value()) {
    check_place(Argument(op, "target", *target).is_integer(), *target);
  }
  if (mask.has_value()) {
    check_place(Argument(op, "mask", *mask).is_real().needs_no_gradient(), *mask);
  }
}

OptionalTensor KeptTokens::count(const Tensor& input) const {
  if (target.has_value()) {
    return count_rows(input, *target, mask, ignore_index, 0);
  }
  if (mask.has_value()) {
    return count_rows(input, at::zeros_like(*mask, at::kInt), mask, -1, 0);
  }
  return std::nullopt;
}

losses::Labels KeptTokens::read(Call& call, int64_t tokens, int64_t classes) const {
  // Without targets, class 0 stands in for them.
  return {.tokens = tokens,
          .classes = classes,
          .targets =
              call.read_indices(target.has_value() ? *target : zeros(call, {1}, at::kInt).tensor()),
          .options = {.ignore_index = target.has_value() ? ignore_index : -1},
          .token_weights = mask.has_value() ? call.read_floats(*mask) : nullptr};
}

void KeptTokens::check_host_values(const char* op, const losses::Labels& labels) const {
  for (int64_t token = 0; target.has_value() && target->is_cpu() && token < labels.tokens;
       ++token) {
    const int64_t index = labels.target(token);
    TORCH_CHECK_INDEX(labels.is_class(index) || index == ignore_index, "onepass.", op,
                      ": target is ", index, " at token ", token, ", expected a class from 0 to ",
                      labels.classes - 1, " or ignore_index, ", ignore_index);
  }
}

void DivergenceSettings::check(const char* op, at::Device device) const {
  check_number(op, "beta", beta, beta >= 0 && beta <= 1, "a number from 0 to 1");
  check_temperature(op, temperature);
  TORCH_CHECK_VALUE(reduction == "mean" || reduction == "sum" || reduction == "none", "onepass.",
                    op, ": reduction is '", reduction, "', expected 'mean', 'sum' or 'none'");
  if (normalizer.has_value()) {
    Argument(op, "normalizer", *normalizer)
        .is_real()
        .is_single()
        .is_on(device, "input")
        .needs_no_gradient();
  }
}

losses::DivergenceOptions DivergenceSettings::options() const {
  return {.mixture = losses::Mixture::of(beta), .temperature = static_cast<float>(temperature)};
}

void DivergenceSettings::complete(Call& call, losses::Labels& labels) const {
  using losses::Reduction;
  const Reduction unless_none = reduction == "mean" ? Reduction::kMean : Reduction::kSum;
  labels.options.reduction = is_per_token() ? Reduction::kNone : unless_none;
  labels.normalizer = normalizer.has_value() ? call.read_floats(*normalizer) : nullptr;
}

DivergenceFindings DivergenceFindings::make(const Call& call, const SymInt& tokens) {
  return {zeros(call, {tokens, kFloatsOf<losses::Softmaxes>}).tensor(),
          zeros(call, {tokens, kFloatsOf<losses::DivergenceSums>}).tensor(),
          call.result({}, at::kFloat).tensor()};
}

void DivergenceFindings::check(const char* op, const SymInt& tokens, at::Device device) const {
  check_saved(op, "softmaxes", softmaxes, {tokens, kFloatsOf<losses::Softmaxes>}, device);
  check_saved(op, "sums", sums, {tokens, kFloatsOf<losses::DivergenceSums>}, device);
  check_saved(op, "on_tokens", on_tokens, {}, device);
}

// Only forward writes through these pointers, to tensors that it has just made.
losses::DivergenceProgram DivergenceFindings::program(
    Call& call, const losses::RowTile& tile, const losses::DivergenceOptions& options) const {
  return {tile, const_cast<losses::Softmaxes*>(call.read_floats<losses::Softmaxes>(softmaxes)),
          const_cast<losses::DivergenceSums*>(call.read_floats<losses::DivergenceSums>(sums)),
          options};
}

}  // namespace onepass::ops
