// The norm that gradients are clipped by: checks and dispatch.
#include "onepass/multi_tensor/kernels.h"
#include "onepass/torch/multi_tensor/optimizer_ops.h"
#include "onepass/torch/multi_tensor/tensor_list.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {
namespace total_norm_op {

struct Arguments {
  ONEPASS_FIELDS((TensorList, tensors), (bool, is_max));
};

Tensor kernel(const Arguments& args) {
  Call call(check_list("optim", args.tensors, std::nullopt));
  const Result total = call.result({}, at::kFloat);
  if (call.has_data()) {
    const auto views = read_list(call, args.tensors);
    call.run([&](const auto& context) {
      if (args.is_max) {
        multi_tensor::max_norm(context, views, total.data<float>());
      } else {
        multi_tensor::l2_norm(context, views, {total.data<float>(), nullptr}, {});
      }
    });
  }
  return total.tensor();
}

constexpr Operator<kernel> kTotalNorm("total_norm");

Tensor autograd_kernel(const Arguments& args) {
  const at::NoGradGuard no_grad;
  return kTotalNorm.below_autograd(args);
}

TORCH_LIBRARY_FRAGMENT(onepass, library) { kTotalNorm.define<autograd_kernel>(library); }

}  // namespace total_norm_op
}  // namespace

Tensor total_norm(TensorList tensors, bool is_max) {
  return total_norm_op::autograd_kernel({tensors, is_max});
}

}  // namespace onepass::ops
