// The norm that gradients are clipped by: checks and dispatch.
#include "onepass/multi_tensor/kernels.h"
#include "onepass/torch/multi_tensor/optimizer_ops.h"
#include "onepass/torch/multi_tensor/tensor_list.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {

at::Tensor kernel(at::TensorList tensors, bool is_max) {
  Call call(check_list("optim", tensors, std::nullopt));
  const Result total = call.result({}, at::kFloat);
  if (call.has_data()) {
    const auto views = read_list(call, tensors);
    call.run([&](const auto& context) {
      if (is_max) {
        multi_tensor::max_norm(context, views, total.data<float>());
      } else {
        multi_tensor::l2_norm(context, views, {total.data<float>(), nullptr}, {});
      }
    });
  }
  return total.tensor();
}

constexpr Operator<kernel> kTotalNorm("total_norm", "(Tensor[] tensors, bool is_max) -> Tensor");

}  // namespace

TORCH_LIBRARY_FRAGMENT(onepass, library) { kTotalNorm.define(library, total_norm); }

at::Tensor total_norm(at::TensorList tensors, bool is_max) {
  const at::NoGradGuard no_grad;
  return kTotalNorm.below_autograd(tensors, is_max);
}

}  // namespace onepass::ops
