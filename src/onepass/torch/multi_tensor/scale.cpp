// multi_tensor.scale_, and scaling into another list: checks, dispatch and autograd.
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include <algorithm>
#include <cstddef>

#include "onepass/multi_tensor/kernels.h"
#include "onepass/torch/multi_tensor/tensor_list.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {

using at::Tensor;

constexpr const char* kName = "multi_tensor.scale_";

at::Device check(const char* op, at::TensorList tensors, const OptionalTensor& factor,
                 const OptionalTensor& found_inf) {
  const at::Device device = check_list(op, tensors, found_inf);
  if (factor.has_value()) {
    const Argument argument(op, "factor", *factor);
    argument.has_dtype({at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}, "a floating-point type")
        .is_single();
    if (!factor->is_cpu() && !tensors.empty()) {
      argument.is_on(device, "tensors[0]");
    }
  }
  return device;
}

multi_tensor::Factor read_factor(Call& call, double constant, const OptionalTensor& factor,
                                 at::TensorList tensors) {
  if (!factor.has_value()) {
    return {static_cast<float>(constant)};
  }
  if (factor->is_cpu()) {
    return {static_cast<float>(constant * factor->item<double>())};
  }
  // A factor taken from the list itself would change while the kernel reads it.
  const bool is_in_list = std::ranges::any_of(
      tensors, [&](const Tensor& tensor) { return tensor.is_alias_of(*factor); });
  const bool needs_copy = is_in_list || factor->scalar_type() == at::kDouble;
  const Tensor value = needs_copy ? factor->to(at::kFloat, false, /*copy=*/true) : *factor;
  return {static_cast<float>(constant), call.read_strided<1>(value.reshape(1))};
}

void kernel(at::TensorList tensors, double constant, const OptionalTensor& factor,
            const OptionalTensor& found_inf) {
  Call call(check(kName, tensors, factor, found_inf));
  if (!call.has_data() || tensors.empty()) {
    return;
  }
  check_no_overlap(kName, "tensors", tensors);
  const multi_tensor::Factor product = read_factor(call, constant, factor, tensors);
  const multi_tensor::Flag flag = write_flag(found_inf);
  const auto views = write_list(call, tensors);
  call.run([&](const auto& context) { multi_tensor::scale(context, views, product, flag); });
}

constexpr Operator<kernel> kScale(
    "scale_",
    "(Tensor(a!)[] tensors, float constant, Tensor? factor, Tensor(b!)? found_inf) -> ()");

// Out of place, because mark_dirty refuses views and breaks under torch.compile.
struct Scaled : torch::autograd::Function<Scaled> {
  static Tensor forward(AutogradContext* ctx, const Tensor& tensor, double constant,
                        const OptionalTensor& factor, const OptionalTensor& found_inf) {
    ctx->save_for_backward({factor.value_or(Tensor())});
    ctx->saved_data["constant"] = constant;
    Tensor scaled = tensor.clone();
    kScale.below_autograd(scaled, constant, factor, found_inf);
    return scaled;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& upstream) {
    const Tensor scaled = upstream[0].clone();
    kScale(scaled, ctx->saved_data["constant"].toDouble(),
           if_defined(ctx->get_saved_variables()[0]), std::nullopt);
    return {scaled, {}, {}, {}};
  }
};

void autograd_kernel(at::TensorList tensors, double constant, const OptionalTensor& factor,
                     const OptionalTensor& found_inf) {
  if (factor.has_value()) {
    Argument(kName, "factor", *factor).needs_no_gradient();
  }
  if (std::ranges::none_of(tensors, is_differentiated)) {
    kScale.below_autograd(tensors, constant, factor, found_inf);
    // Under tracing the kernel sees stand-ins, and autograd must hear of these.
    std::ranges::for_each(tensors, declare_write);
    return;
  }
  check(kName, tensors, factor, found_inf);
  if (!at::areAnyTensorSubclassLike(tensors)) {  // traced tensors have no addresses
    check_no_overlap(kName, "tensors", tensors);
  }
  variable_list scaled;
  for (const Tensor& tensor : tensors) {
    torch::autograd::check_inplace(tensor, tensor.requires_grad());
    scaled.push_back(Scaled::apply(tensor, constant, factor, found_inf));
  }
  for (size_t index = 0; index < tensors.size(); ++index) {
    tensors[index].copy_(scaled[index]);
  }
}

// Shapes may differ, as between a weight and its part of a flat buffer.
void into_kernel(at::TensorList targets, at::TensorList sources, double constant,
                 const OptionalTensor& factor, const OptionalTensor& found_inf) {
  constexpr const char* kOp = "integrations.megatron";
  const at::Device device = check(kOp, sources, factor, found_inf);
  TORCH_CHECK_VALUE(targets.size() == sources.size(), "onepass.", kOp, ": there are ",
                    targets.size(), " targets, expected one for each of ", sources.size(),
                    " tensors");
  for (int64_t index = 0; index < std::ssize(targets); ++index) {
    const c10::SymInt count = sources[index].sym_numel();
    Argument(kOp, "targets", targets[index], index)
        .is_float()
        .is_on(device, "tensors[0]")
        .has_shape(targets[index].sym_numel() == count, count, " elements");
  }
  Call call(device);
  if (!call.has_data() || targets.empty()) {
    return;
  }
  check_no_overlap(kOp, "targets", targets, sources);
  const multi_tensor::Factor product = read_factor(call, constant, factor, targets);
  const multi_tensor::Flag flag = write_flag(found_inf);
  const auto from = read_list(call, sources, Order::kRowMajor);
  const auto to = write_list(call, targets, Order::kRowMajor, OldValues::kReplaced);
  call.run([&](const auto& context) { multi_tensor::scale(context, from, to, product, flag); });
}

constexpr Operator<into_kernel> kScaleInto(
    "scale_into_",
    "(Tensor(a!)[] targets, Tensor[] sources, float constant, Tensor? factor, "
    "Tensor(b!)? found_inf) -> ()");

// An optimiser's copies are no part of any graph, whatever the gradient mode.
void into_autograd_kernel(at::TensorList targets, at::TensorList sources, double constant,
                          const OptionalTensor& factor, const OptionalTensor& found_inf) {
  const at::NoGradGuard no_grad;
  kScaleInto.below_autograd(targets, sources, constant, factor, found_inf);
  std::ranges::for_each(targets, declare_write);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kScale.define(library, autograd_kernel);
  kScaleInto.define(library, into_autograd_kernel);
}

void scale_(at::TensorList tensors, const std::variant<double, Tensor>& factor,
            const MultiTensorOptions& options) {
  const auto [constant, tensor] = number_or_tensor(factor, 1.0);
  kScale(tensors, constant, tensor, options.found_inf);
}

}  // namespace onepass::ops
