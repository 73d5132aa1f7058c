// multi_tensor.l2_norm: checks, dispatch and autograd.
#include <algorithm>
#include <utility>
#include <vector>

#include "onepass/multi_tensor/kernels.h"
#include "onepass/torch/autograd_node.h"
#include "onepass/torch/multi_tensor/tensor_list.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {
namespace l2_norm_op {

constexpr const char* kName = "multi_tensor.l2_norm";

struct Arguments {
  ONEPASS_FIELDS((TensorList, tensors), (Written<OptionalTensor>, found_inf));
};

struct Results {
  ONEPASS_FIELDS((Tensor, total), (Tensor, per_tensor));
};

Results forward_kernel(const Arguments& args) {
  const auto& [tensors, found_inf] = args;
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

struct SavedNorms {
  ONEPASS_FIELDS((TensorList, tensors), (Results, norms));
};

struct BackwardArguments {
  ONEPASS_FIELDS((SavedNorms, saved), (Tensor, grad_total), (Tensor, grad_per_tensor));
};

std::vector<Tensor> backward_kernel(const BackwardArguments& args) {
  const TensorList tensors = args.saved.tensors;
  const auto& [total, per_tensor] = args.saved.norms;
  const at::Device device = tensors.empty() ? total.device() : check_list(kName, tensors, {});
  const auto check_count = [&](const char* name, const Tensor& tensor, int64_t count) {
    Argument(kName, name, tensor)
        .is_float()
        .is_on(device, "tensors[0]")
        .has_shape(tensor.sym_numel() == count, count, " elements");
  };
  check_count("total", total, 1);
  check_count("grad_total", args.grad_total, 1);
  check_count("per_tensor", per_tensor, std::ssize(tensors));
  check_count("grad_per_tensor", args.grad_per_tensor, std::ssize(tensors));

  Call call(device);
  std::vector<Tensor> gradients;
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
    const ReadNorms upstream{call.read_floats(args.grad_total),
                             call.read_floats(args.grad_per_tensor)};
    call.run([&](const auto& context) {
      multi_tensor::l2_norm_backward(context, views, norms, upstream, gradient_views);
    });
  }
  return gradients;
}

constexpr Operator<forward_kernel> kForward("l2_norm");
constexpr Operator<backward_kernel> kBackward("l2_norm_backward");

struct L2Norm : Node<L2Norm> {
  using Inputs = std::vector<Tensor>;
  using Outputs = Results;
  using Saved = SavedNorms;

  static Inputs gradients(const Saved& saved, const Outputs& upstream,
                          const Needs<Inputs>& /*needs*/) {
    return kBackward.from_backward({saved, upstream.total, upstream.per_tensor});
  }
};

Results autograd_kernel(const Arguments& args) {
  Results norms = kForward.below_autograd(args);
  // The usual list holds gradients, and building a node over hundreds of them would be wasted.
  if (std::ranges::any_of(args.tensors, is_differentiated)) {
    add_node<L2Norm>(args.tensors.vec(), norms, {args.tensors, norms});
  }
  return norms;
}

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define<autograd_kernel>(library);
  kBackward.define_without_gradient(library);
}

}  // namespace l2_norm_op
}  // namespace

Norms l2_norm(TensorList tensors, const MultiTensorOptions& options) {
  auto [total, per_tensor] = l2_norm_op::kForward({tensors, options.found_inf});
  return {std::move(total), std::move(per_tensor)};
}

}  // namespace onepass::ops
