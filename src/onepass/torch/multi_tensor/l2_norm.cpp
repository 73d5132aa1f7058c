// multi_tensor.l2_norm: checks, dispatch and autograd.
#include <algorithm>
#include <tuple>
#include <vector>

#include "onepass/multi_tensor/kernels.h"
#include "onepass/torch/multi_tensor/tensor_list.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {

using at::Tensor;

constexpr const char* kName = "multi_tensor.l2_norm";

std::tuple<Tensor, Tensor> forward_kernel(at::TensorList tensors, const OptionalTensor& found_inf) {
  Call call(check_list(kName, tensors, found_inf));
  const Result total = call.result({}, at::kFloat);
  const Result per_tensor = call.result({std::ssize(tensors)}, at::kFloat);
  if (call.has_data()) {
    const auto views = read_list(call, tensors);
    const multi_tensor::Flag flag = write_flag(found_inf);
    call.run([&](const auto& context) {
      multi_tensor::l2_norm(context, views, {total.data<float>(), per_tensor.data<float>()}, flag);
    });
  }
  return {total.tensor(), per_tensor.tensor()};
}

variable_list backward_kernel(at::TensorList tensors, const Tensor& total, const Tensor& per_tensor,
                              const Tensor& grad_total, const Tensor& grad_per_tensor) {
  const at::Device device = tensors.empty() ? total.device() : check_list(kName, tensors, {});
  const auto check_count = [&](const char* name, const Tensor& tensor, int64_t count) {
    Argument(kName, name, tensor)
        .is_float()
        .is_on(device, "tensors[0]")
        .has_shape(tensor.sym_numel() == count, count, " elements");
  };
  check_count("total", total, 1);
  check_count("grad_total", grad_total, 1);
  check_count("per_tensor", per_tensor, std::ssize(tensors));
  check_count("grad_per_tensor", grad_per_tensor, std::ssize(tensors));

  Call call(device);
  variable_list gradients;
  std::vector<FlatView<void>> gradient_views;
  for (const Tensor& tensor : tensors) {
    const Result gradient = Call::result_like(tensor);
    gradients.push_back(gradient.tensor());
    if (call.has_data()) {
      gradient_views.push_back(gradient.flat());
    }
  }
  if (call.has_data()) {
    using ReadNorms = multi_tensor::Norms<const float>;
    const auto views = read_list(call, tensors);
    const ReadNorms norms{call.read_floats(total), call.read_floats(per_tensor)};
    const ReadNorms upstream{call.read_floats(grad_total), call.read_floats(grad_per_tensor)};
    call.run([&](const auto& context) {
      multi_tensor::l2_norm_backward(context, views, norms, upstream, gradient_views);
    });
  }
  return gradients;
}

constexpr Operator<forward_kernel> kForward(
    "l2_norm", "(Tensor[] tensors, Tensor(a!)? found_inf) -> (Tensor, Tensor)");
constexpr Operator<backward_kernel> kBackward(
    "l2_norm_backward",
    "(Tensor[] tensors, Tensor total, Tensor per_tensor, Tensor grad_total, "
    "Tensor grad_per_tensor) -> Tensor[]");

struct L2Norm : torch::autograd::Function<L2Norm> {
  static variable_list forward(AutogradContext* ctx, at::TensorList tensors,
                               const OptionalTensor& found_inf) {
    auto [total, per_tensor] = kForward.below_autograd(tensors, found_inf);
    variable_list saved{total, per_tensor};
    saved.insert(saved.end(), tensors.begin(), tensors.end());
    ctx->save_for_backward(std::move(saved));
    return {total, per_tensor};
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& upstream) {
    const variable_list saved = ctx->get_saved_variables();
    variable_list grads = kBackward.from_backward(at::TensorList(saved).slice(2), saved[0],
                                                  saved[1], upstream[0], upstream[1]);
    grads.emplace_back();  // found_inf
    return grads;
  }
};

std::tuple<Tensor, Tensor> autograd_kernel(at::TensorList tensors,
                                           const OptionalTensor& found_inf) {
  // The usual list holds gradients, and building a node over hundreds of them would be wasted.
  if (std::ranges::none_of(tensors, is_differentiated)) {
    return kForward.below_autograd(tensors, found_inf);
  }
  const variable_list norms = L2Norm::apply(tensors, found_inf);
  return {norms[0], norms[1]};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define(library, autograd_kernel);
  kBackward.define_without_gradient(library);
}

Norms l2_norm(at::TensorList tensors, const MultiTensorOptions& options) {
  auto [total, per_tensor] = kForward(tensors, options.found_inf);
  return {std::move(total), std::move(per_tensor)};
}

}  // namespace onepass::ops
