// The camera model's regulariser: checks, dispatch and autograd.
#include "onepass/isp/regularizer.h"

#include "onepass/torch/autograd_node.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/isp/arguments.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {
namespace regularizer_op {

constexpr const char* kName = "isp.PPISP.get_regularization_loss";

struct Arguments {
  ONEPASS_FIELDS((CameraTables, tables), (NumberList<double>, weights));
};

// Returns the tables' device.
at::Device check(const Arguments& args) {
  check_tables(kName, args.tables, args.tables.exposure, "exposure");
  check_regularizer_weights(kName, args.weights);
  return args.tables.exposure.device();
}

Tensor forward_kernel(const Arguments& args) {
  Call call(check(args));
  const Result loss = call.result({}, at::kFloat);
  if (call.has_data()) {
    const isp::RegularizerInputs inputs = read_regularizer(call, args.tables, args.weights);
    call.run([&](const auto& context) {
      isp::regularizer_forward(context, inputs, loss.data<float>());
    });
  }
  return loss.tensor();
}

struct BackwardArguments {
  ONEPASS_FIELDS((Tensor, grad_loss), (Arguments, forward));
};

CameraTables backward_kernel(const BackwardArguments& args) {
  const auto& [tables, weights] = args.forward;
  const at::Device device = check(args.forward);
  Argument(kName, "grad_loss", args.grad_loss).is_float().is_single().is_on(device, "exposure");
  Call call(device);
  const TableResults grads = TableResults::of(tables, [&](const Tensor& table) {
    return call.result(table.sym_sizes(), table.scalar_type());
  });
  if (call.has_data()) {
    const isp::RegularizerInputs inputs = read_regularizer(call, tables, weights);
    const float* upstream = call.read_floats(args.grad_loss);
    const isp::RegularizerGradients gradients{grads.exposure.elements(),
                                              grads.vignetting.elements(), grads.color.elements(),
                                              grads.crf.elements()};
    call.run([&](const auto& context) {
      isp::regularizer_backward(context, inputs, upstream, gradients);
    });
  }
  return grads.tensors();
}

constexpr Operator<forward_kernel> kForward("isp_regularizer");
constexpr Operator<backward_kernel> kBackward("isp_regularizer_backward");

struct Regularizer : Node<Regularizer> {
  using Inputs = CameraTables;
  using Outputs = Tensor;
  using Saved = Arguments;

  static Inputs gradients(const Saved& saved, const Tensor& upstream,
                          const Needs<Inputs>& /*needs*/) {
    return kBackward.from_backward({upstream, saved});
  }
};

Tensor autograd_kernel(const Arguments& args) {
  Tensor loss = kForward.below_autograd(args);
  add_node<Regularizer>(args.tables, loss, args);
  return loss;
}

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define<autograd_kernel>(library);
  kBackward.define_without_gradient(library);
}

}  // namespace regularizer_op
}  // namespace

Tensor isp_regularizer(const Tensor& exposure, const Tensor& vignetting, const Tensor& color,
                       const Tensor& crf, const RegularizerOptions& options) {
  return regularizer_op::kForward({{exposure, vignetting, color, crf}, as_weights(options)});
}

}  // namespace onepass::ops
