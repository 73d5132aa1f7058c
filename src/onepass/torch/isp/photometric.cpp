// isp.photometric_loss and isp.ssim: checks, dispatch and autograd.
#include "onepass/isp/photometric.h"

#include <optional>
#include <string>

#include "onepass/torch/autograd_node.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/isp/arguments.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {
namespace photometric_op {

constexpr const char* kLossName = "isp.photometric_loss";

struct Arguments {
  ONEPASS_FIELDS((Tensor, pred), (Tensor, target), (OptionalTensor, mask),
                 (std::optional<double>, ssim_weight),  // none asks for SSIM itself
                 (std::string, padding), (bool, with_gradient, false),
                 (OptionalTensor, ssim_weight_tensor, std::nullopt));

  [[nodiscard]] const char* op() const { return ssim_weight.has_value() ? kLossName : "isp.ssim"; }
};

struct Results {
  ONEPASS_FIELDS((Tensor, loss), (Tensor, gradient));  // empty without with_gradient
};

Results forward_kernel(const Arguments& args) {
  const char* op = args.op();
  const Tensor& pred = args.pred;
  const TargetArguments compared{op, args.target, args.mask, parse_padding(op, args.padding)};
  const SsimWeightArgument weight{op, args.ssim_weight.value_or(1), args.ssim_weight_tensor};
  compared.check(pred, "pred");
  weight.check(pred, "pred");
  Call call(pred.device());
  const Result loss = call.result({}, at::kFloat);
  const Result gradient = call.result_if(args.with_gradient, pred.sym_sizes(), at::kFloat);
  if (call.has_data()) {
    const isp::PhotometricWeights weights =
        args.ssim_weight.has_value() ? weight.read(call) : isp::PhotometricWeights{0, -1, 1};
    const isp::PhotometricInputs inputs = compared.read(call, pred, weights);
    call.run([&](const auto& context) {
      isp::photometric_forward(context, inputs, {},
                               {loss.data<float>(), nullptr, gradient.data<float>()});
    });
  }
  return {loss.tensor(), gradient.tensor()};
}

// pred's values are not read. It is here so that a second derivative raises instead of being zero.
struct SavedGradient {
  ONEPASS_FIELDS((Tensor, gradient), (Tensor, pred));
};

struct BackwardArguments {
  ONEPASS_FIELDS((Tensor, grad_loss), (SavedGradient, saved));
};

Tensor backward_kernel(const BackwardArguments& args) {
  const auto& [gradient, pred] = args.saved;
  Argument(kLossName, "pred", pred).is_float();
  check_saved(kLossName, "gradient", gradient, pred.sym_sizes(), pred.device());
  Argument(kLossName, "grad_loss", args.grad_loss)
      .is_float()
      .is_single()
      .is_on(pred.device(), "pred");
  Call call(pred.device());
  const Result grad_pred = call.result(pred.sym_sizes(), pred.scalar_type());
  if (call.has_data()) {
    const float* saved = call.read_floats(gradient);
    const float* upstream = call.read_floats(args.grad_loss);
    call.run([&](const auto& context) {
      isp::photometric_backward(context, saved, upstream, grad_pred.flat());
    });
  }
  return grad_pred.tensor();
}

constexpr Operator<forward_kernel> kForward("isp_photometric");
constexpr Operator<backward_kernel> kBackward("isp_photometric_backward");

struct Photometric : Node<Photometric> {
  using Inputs = Tensor;
  using Outputs = Tensor;
  using Saved = SavedGradient;

  static Tensor gradients(const Saved& saved, const Tensor& upstream,
                          const Needs<Inputs>& /*needs*/) {
    return kBackward.from_backward({upstream, saved});
  }
};

Results autograd_kernel(Arguments args) {
  Argument(args.op(), "target", args.target).needs_no_gradient();
  if (args.ssim_weight_tensor.has_value()) {
    Argument(kLossName, "ssim_weight", *args.ssim_weight_tensor).needs_no_gradient();
  }
  args.with_gradient =
      args.with_gradient || (args.pred.requires_grad() && c10::GradMode::is_enabled());
  Results results = kForward.below_autograd(args);
  add_node<Photometric>(args.pred, results.loss, {results.gradient, args.pred});
  return results;
}

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define<autograd_kernel>(library);
  kBackward.define_without_gradient(library);
}

}  // namespace photometric_op
}  // namespace

Tensor isp_ssim(const Tensor& pred, const Tensor& target, const SsimOptions& options) {
  return photometric_op::kForward({pred, target, options.mask, std::nullopt, options.padding}).loss;
}

Tensor isp_photometric_loss(const Tensor& pred, const Tensor& target,
                            const PhotometricOptions& options) {
  const SsimOptions& ssim = options.ssim;
  return photometric_op::kForward({pred, target, ssim.mask, options.ssim_weight, ssim.padding})
      .loss;
}

}  // namespace onepass::ops
