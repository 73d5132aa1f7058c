// isp.photometric_loss and isp.ssim: checks, dispatch and autograd.
#include "onepass/isp/photometric.h"

#include <optional>
#include <tuple>

#include "onepass/torch/checks.h"
#include "onepass/torch/isp/arguments.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {

using at::Tensor;
using SsimWeight = std::optional<double>;  // none asks for SSIM itself

constexpr const char* kLossName = "isp.photometric_loss";

const char* name_of(SsimWeight ssim_weight) {
  return ssim_weight.has_value() ? kLossName : "isp.ssim";
}

// The result, and its gradient or an empty tensor.
std::tuple<Tensor, Tensor> forward_kernel(const Tensor& pred, const Tensor& target,
                                          const OptionalTensor& mask, SsimWeight ssim_weight,
                                          SchemaString padding, bool with_gradient,
                                          const OptionalTensor& ssim_weight_tensor) {
  const char* op = name_of(ssim_weight);
  const TargetArguments args{op, target, mask, parse_padding(op, padding)};
  const SsimWeightArgument weight{op, ssim_weight.value_or(1), ssim_weight_tensor};
  args.check(pred, "pred");
  weight.check(pred, "pred");
  Call call(pred.device());
  const Result loss = call.result({}, at::kFloat);
  const Result gradient = call.result_if(with_gradient, pred.sym_sizes(), at::kFloat);
  if (call.has_data()) {
    const isp::PhotometricWeights weights =
        ssim_weight.has_value() ? weight.read(call) : isp::PhotometricWeights{0, -1, 1};
    const isp::PhotometricInputs inputs = args.read(call, pred, weights);
    call.run([&](const auto& context) {
      isp::photometric_forward(context, inputs, {},
                               {loss.data<float>(), nullptr, gradient.data<float>()});
    });
  }
  return {loss.tensor(), gradient.tensor()};
}

// pred's values are not read. It is here so that a second derivative raises instead of being zero.
Tensor backward_kernel(const Tensor& grad_loss, const Tensor& gradient, const Tensor& pred) {
  Argument(kLossName, "pred", pred).is_float();
  check_saved(kLossName, "gradient", gradient, pred.sym_sizes(), pred.device());
  Argument(kLossName, "grad_loss", grad_loss).is_float().is_single().is_on(pred.device(), "pred");
  Call call(pred.device());
  const Result grad_pred = call.result(pred.sym_sizes(), pred.scalar_type());
  if (call.has_data()) {
    const float* saved = call.read_floats(gradient);
    const float* upstream = call.read_floats(grad_loss);
    call.run([&](const auto& context) {
      isp::photometric_backward(context, saved, upstream, grad_pred.flat());
    });
  }
  return grad_pred.tensor();
}

constexpr Operator<forward_kernel> kForward(
    "isp_photometric",
    "(Tensor pred, Tensor target, Tensor? mask, float? ssim_weight, str padding, "
    "bool with_gradient=False, Tensor? ssim_weight_tensor=None) -> (Tensor, Tensor)");
constexpr Operator<backward_kernel> kBackward(
    "isp_photometric_backward", "(Tensor grad_loss, Tensor gradient, Tensor pred) -> Tensor");

struct Photometric : torch::autograd::Function<Photometric> {
  template <typename Run>
  static Tensor forward(AutogradContext* ctx, const Tensor& pred, const Run& run,
                        Tensor* gradient) {
    Tensor loss;
    std::tie(loss, *gradient) = run();
    ctx->save_for_backward({*gradient, pred});
    return loss;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& upstream) {
    const variable_list saved = ctx->get_saved_variables();
    return {kBackward.from_backward(upstream[0], saved[0], saved[1]), {}, {}};
  }
};

std::tuple<Tensor, Tensor> autograd_kernel(const Tensor& pred, const Tensor& target,
                                           const OptionalTensor& mask, SsimWeight ssim_weight,
                                           SchemaString padding, bool with_gradient,
                                           const OptionalTensor& ssim_weight_tensor) {
  Argument(name_of(ssim_weight), "target", target).needs_no_gradient();
  if (ssim_weight_tensor.has_value()) {
    Argument(kLossName, "ssim_weight", *ssim_weight_tensor).needs_no_gradient();
  }
  with_gradient = with_gradient || (pred.requires_grad() && c10::GradMode::is_enabled());
  const auto run = [&] {
    return kForward.below_autograd(pred, target, mask, ssim_weight, padding, with_gradient,
                                   ssim_weight_tensor);
  };
  Tensor gradient;
  Tensor loss = Photometric::apply(pred, run, &gradient);
  return {std::move(loss), std::move(gradient)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define(library, autograd_kernel);
  kBackward.define_without_gradient(library);
}

Tensor isp_ssim(const Tensor& pred, const Tensor& target, const SsimOptions& options) {
  return std::get<0>(
      kForward(pred, target, options.mask, std::nullopt, options.padding, false, std::nullopt));
}

Tensor isp_photometric_loss(const Tensor& pred, const Tensor& target,
                            const PhotometricOptions& options) {
  return std::get<0>(kForward(pred, target, options.ssim.mask, options.ssim_weight,
                              options.ssim.padding, false, std::nullopt));
}

}  // namespace onepass::ops
