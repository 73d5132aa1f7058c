// One step of Adam over lists of tensors: checks and dispatch.
#include <algorithm>
#include <vector>

#include "onepass/multi_tensor/kernels.h"
#include "onepass/torch/registration.h"
#include "onepass/torch/tensor_list.h"

namespace onepass::ops {
namespace {

using at::Tensor;
using at::TensorList;

constexpr const char* kName = "isp.PPISP's optimiser";

void check_beside(TensorList parameters, const char* name, TensorList tensors) {
  TORCH_CHECK_VALUE(tensors.size() == parameters.size(), "onepass.", kName, ": there are ",
                    tensors.size(), " of ", name, ", expected one for each of ", parameters.size(),
                    " parameters");
  for (int64_t index = 0; index < std::ssize(tensors); ++index) {
    Argument(kName, name, tensors[index], index).is_on(parameters[0].device(), "params[0]");
  }
}

void check_like(TensorList parameters, const char* name, TensorList tensors) {
  check_beside(parameters, name, tensors);
  for (int64_t index = 0; index < std::ssize(tensors); ++index) {
    const Tensor& parameter = parameters[index];
    Argument(kName, name, tensors[index], index)
        .is_float()
        .has_dtype({parameter.scalar_type()}, "that of its parameter")
        .has_shape(tensors[index].sym_sizes().equals(parameter.sym_sizes()), parameter.sym_sizes());
  }
}

std::vector<FlatView<void>> write_list(Call& call, TensorList tensors) {
  std::vector<FlatView<void>> views;
  views.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    views.push_back(call.write_flat(tensor, Order::kRowMajor));
  }
  return views;
}

// The learning rate is `lr`, times `device_lr` if there is one.
void kernel(TensorList params, TensorList grads, TensorList exp_avgs, TensorList exp_avg_sqs,
            TensorList steps, double lr, const OptionalTensor& device_lr, double beta1,
            double beta2, double eps) {
  check_like(params, "params", params);
  check_like(params, "grads", grads);
  check_like(params, "exp_avgs", exp_avgs);
  check_like(params, "exp_avg_sqs", exp_avg_sqs);
  check_beside(params, "steps", steps);
  for (int64_t index = 0; index < std::ssize(steps); ++index) {
    Argument(kName, "steps", steps[index], index).has_dtype({at::kFloat}, "float32").is_single();
  }
  if (params.empty()) {
    return;
  }
  if (device_lr.has_value()) {
    Argument(kName, "lr", *device_lr)
        .has_dtype({at::kFloat, at::kDouble}, "float32 or float64")
        .is_single()
        .is_on(params[0].device(), "params[0]");
  }
  Call call(params[0].device());
  if (!call.has_data()) {
    return;
  }
  multi_tensor::AdamSettings settings{{static_cast<float>(lr)}, beta1, beta2, eps};
  if (device_lr.has_value()) {
    settings.rate.on_device = {call.read_floats(*device_lr)};
  }
  const auto gradients = read_list(call, grads, Order::kRowMajor);
  const auto parameters = write_list(call, params);
  const auto means = write_list(call, exp_avgs);
  const auto mean_squares = write_list(call, exp_avg_sqs);
  const auto counts = write_list(call, steps);
  call.run([&](const auto& context) {
    multi_tensor::adam(context, {parameters, gradients, means, mean_squares, counts}, settings);
  });
}

constexpr Operator<kernel> kAdam(
    "adam_",
    "(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs, "
    "Tensor(d!)[] steps, float lr, Tensor? device_lr, float beta1, float beta2, float eps) -> ()");

// An optimiser's step is no part of any graph, whatever the gradient mode.
void autograd_kernel(TensorList params, TensorList grads, TensorList exp_avgs,
                     TensorList exp_avg_sqs, TensorList steps, double lr,
                     const OptionalTensor& device_lr, double beta1, double beta2, double eps) {
  const at::NoGradGuard no_grad;
  kAdam.below_autograd(params, grads, exp_avgs, exp_avg_sqs, steps, lr, device_lr, beta1, beta2,
                       eps);
  // Under tracing the kernel sees stand-ins, and autograd must hear of these.
  for (const TensorList written : {params, exp_avgs, exp_avg_sqs, steps}) {
    std::ranges::for_each(written, declare_write);
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(onepass, library) { kAdam.define(library, autograd_kernel); }

}  // namespace onepass::ops
