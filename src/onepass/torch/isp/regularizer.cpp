// The camera model's regulariser: checks, dispatch and autograd.
#include "onepass/isp/regularizer.h"

#include <array>
#include <tuple>

#include "onepass/torch/checks.h"
#include "onepass/torch/isp/arguments.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {

using at::Tensor;
using Weights = at::ArrayRef<double>;

constexpr const char* kName = "isp.PPISP.get_regularization_loss";

void check(const CameraTables& tables, Weights weights) {
  check_tables(kName, tables, tables.exposure, "exposure");
  check_regularizer_weights(kName, weights);
}

Tensor forward_kernel(const Tensor& exposure, const Tensor& vignetting, const Tensor& color,
                      const Tensor& crf, Weights weights) {
  const CameraTables tables{exposure, vignetting, color, crf};
  check(tables, weights);
  Call call(exposure.device());
  const Result loss = call.result({}, at::kFloat);
  if (call.has_data()) {
    const isp::RegularizerInputs inputs = read_regularizer(call, tables, weights);
    call.run([&](const auto& context) {
      isp::regularizer_forward(context, inputs, loss.data<float>());
    });
  }
  return loss.tensor();
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward_kernel(const Tensor& grad_loss,
                                                           const Tensor& exposure,
                                                           const Tensor& vignetting,
                                                           const Tensor& color, const Tensor& crf,
                                                           Weights weights) {
  const CameraTables tables{exposure, vignetting, color, crf};
  check(tables, weights);
  Argument(kName, "grad_loss", grad_loss)
      .is_float()
      .is_single()
      .is_on(exposure.device(), "exposure");
  Call call(exposure.device());
  const auto like = [&](const Tensor& table) {
    return call.result(table.sym_sizes(), table.scalar_type());
  };
  const std::array grads{like(exposure), like(vignetting), like(color), like(crf)};
  if (call.has_data()) {
    const isp::RegularizerInputs inputs = read_regularizer(call, tables, weights);
    const float* upstream = call.read_floats(grad_loss);
    const isp::RegularizerGradients gradients{grads[0].elements(), grads[1].elements(),
                                              grads[2].elements(), grads[3].elements()};
    call.run([&](const auto& context) {
      isp::regularizer_backward(context, inputs, upstream, gradients);
    });
  }
  return {grads[0].tensor(), grads[1].tensor(), grads[2].tensor(), grads[3].tensor()};
}

#define ONEPASS_REGULARIZER_INPUTS \
  "Tensor exposure, Tensor vignetting, Tensor color, Tensor crf, float[] weights"

constexpr Operator<forward_kernel> kForward("isp_regularizer",
                                            "(" ONEPASS_REGULARIZER_INPUTS ") -> Tensor");
constexpr Operator<backward_kernel> kBackward("isp_regularizer_backward",
                                              "(Tensor grad_loss, " ONEPASS_REGULARIZER_INPUTS
                                              ") -> (Tensor, Tensor, Tensor, Tensor)");

struct Regularizer : torch::autograd::Function<Regularizer> {
  static Tensor forward(AutogradContext* ctx, const Tensor& exposure, const Tensor& vignetting,
                        const Tensor& color, const Tensor& crf, Weights weights) {
    ctx->save_for_backward({exposure, vignetting, color, crf});
    ctx->saved_data["weights"] = weights;
    return kForward.below_autograd(exposure, vignetting, color, crf, weights);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& upstream) {
    const variable_list saved = ctx->get_saved_variables();
    variable_list grads(5);
    std::tie(grads[0], grads[1], grads[2], grads[3]) =
        kBackward.from_backward(upstream[0], saved[0], saved[1], saved[2], saved[3],
                                ctx->saved_data["weights"].toDoubleVector());
    return grads;
  }
};

Tensor autograd_kernel(const Tensor& exposure, const Tensor& vignetting, const Tensor& color,
                       const Tensor& crf, Weights weights) {
  return Regularizer::apply(exposure, vignetting, color, crf, weights);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define(library, autograd_kernel);
  kBackward.define_without_gradient(library);
}

Tensor isp_regularizer(const Tensor& exposure, const Tensor& vignetting, const Tensor& color,
                       const Tensor& crf, const RegularizerOptions& options) {
  return kForward(exposure, vignetting, color, crf, as_weights(options));
}

}  // namespace onepass::ops
