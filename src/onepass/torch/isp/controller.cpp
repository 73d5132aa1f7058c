// The camera model's controller: checks, dispatch and autograd.
#include "onepass/torch/isp/controller.h"

#include <utility>
#include <vector>

#include "onepass/isp/controller.h"
#include "onepass/torch/autograd_node.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/isp/arguments.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {
namespace controller_op {

constexpr const char* kName = "isp.PPISP's controller";
constexpr int64_t kTensorsPerController = int64_t{2} * isp::layer::kCount;
constexpr int64_t kActivationValues = sizeof(isp::Activations) / sizeof(float);

// One of the list of weights and biases.
struct ParameterPlace {
  int64_t controller;
  int layer;
  bool is_bias;

  explicit ParameterPlace(int64_t position)
      : controller(position / kTensorsPerController),
        layer(static_cast<int>(position % kTensorsPerController / 2)),
        is_bias(position % 2 == 1) {}

  [[nodiscard]] c10::SymDimVector shape() const {
    c10::SymDimVector shape{isp::layer::outputs(layer)};
    if (!is_bias) {
      shape.emplace_back(isp::layer::inputs(layer));
      shape.resize(layer < isp::layer::kTrunk ? 4 : 2, 1);
    }
    return shape;
  }

  [[nodiscard]] Tensor view_of(const Tensor& all_gradients) const {
    const int64_t inputs = is_bias ? 1 : isp::layer::inputs(layer);
    const int64_t offset = controller * isp::kControllerParameters + isp::layer::start(layer) +
                           (is_bias ? isp::layer::outputs(layer) * isp::layer::inputs(layer) : 0);
    const c10::SymDimVector sizes = shape();
    c10::SymDimVector strides(sizes.size(), 1);
    strides[0] = inputs;
    return all_gradients.as_strided_symint(sizes, strides, offset);
  }
};

int64_t count_controllers(const Controllers& controllers) {
  return std::ssize(controllers.parameters) / kTensorsPerController;
}

IndexArgument camera_of(const Controllers& controllers) {
  return {kName, controllers.camera_indices, controllers.camera_idx, "camera_idx", "cameras"};
}

void check(const ControllerArguments& args) {
  const Tensor& rgb = args.rgb;
  Argument(kName, "rgb", rgb)
      .is_float()
      .has_shape((rgb.dim() == 3 || rgb.dim() == 4) && rgb.sym_size(-1) >= 3 &&
                     rgb.sym_size(-2) >= isp::kCellSide && rgb.sym_size(-3) >= isp::kCellSide,
                 "[H, W, C] or [B, H, W, C], channels last, with H, W and C each 3 or more");
  check_channels_are_last(kName, rgb);
  if (args.prior.has_value()) {
    const Tensor& prior = *args.prior;
    Argument(kName, "exposure_prior", prior)
        .has_dtype({at::kFloat, at::kDouble, at::kHalf, at::kBFloat16}, "floating point")
        .is_on(rgb.device(), "rgb")
        .has_shape(prior.dim() == 0 || prior.sym_sizes().equals({count_images(rgb)}) ||
                       prior.sym_sizes().equals({1}),
                   "one value, or [", count_images(rgb), "]: one for each image");
  }
  camera_of(args.controllers).check(rgb);
  const int64_t count = std::ssize(args.controllers.parameters);
  TORCH_CHECK_VALUE(count > 0 && count % kTensorsPerController == 0, "onepass.", kName,
                    ": there are ", count, " parameters, expected 16 for each camera");
  for (int64_t position = 0; position < count; ++position) {
    const Tensor& parameter = args.controllers.parameters[position];
    const c10::SymDimVector shape = ParameterPlace(position).shape();
    Argument(kName, "parameters", parameter, position)
        .is_float()
        .is_on(rgb.device(), "rgb")
        .has_shape(parameter.sym_sizes().equals(shape), c10::SymIntArrayRef(shape));
  }
}

std::vector<isp::Controller> read_controllers(Call& call, const Controllers& given) {
  std::vector<isp::Controller> controllers(count_controllers(given));
  for (int64_t position = 0; position < std::ssize(given.parameters); ++position) {
    const ParameterPlace place(position);
    isp::Layer& layer = controllers[place.controller][place.layer];
    (place.is_bias ? layer.bias : layer.weight) = call.read_floats(given.parameters[position]);
  }
  return controllers;
}

isp::ControllerInputs read_inputs(Call& call, const ControllerArguments& args,
                                  const std::vector<isp::Controller>& controllers) {
  isp::ControllerInputs inputs{
      call.read_strided<4>(args.rgb),
      {},
      controllers,
      camera_of(args.controllers).read(call, std::ssize(controllers), args.rgb),
      args.controllers.skips_untrained};
  if (args.prior.has_value()) {
    inputs.prior = call.read_strided<1>(as_float32(*args.prior));
  }
  return inputs;
}

ControllerResults forward_kernel(const ControllerArguments& args) {
  check(args);
  const SymInt images = count_images(args.rgb);
  Call call(args.rgb.device());
  const Result exposure = call.result({images}, at::kFloat);
  const Result color = call.result({images, isp::kColorValues}, at::kFloat);
  const Result activations = call.result({images, kActivationValues}, at::kFloat);
  if (call.has_data() && args.rgb.numel() > 0) {
    const auto controllers = read_controllers(call, args.controllers);
    const isp::ControllerInputs inputs = read_inputs(call, args, controllers);
    const isp::Predictions predictions{exposure.data<float>(), color.data<float>(),
                                       activations.data<isp::Activations>()};
    call.run([&](const auto& context) { isp::controller_forward(context, inputs, predictions); });
  }
  return {{exposure.tensor(), color.tensor()}, activations.tensor()};
}

ControllerGradients backward_kernel(const ControllerBackwardArguments& args) {
  const Tensor& rgb = args.saved.rgb;
  const ControllerArguments forward{rgb, std::nullopt, args.saved.controllers};
  check(forward);
  const SymInt images = count_images(rgb);
  const auto check_rows = [&](const char* name, const Tensor& tensor, c10::SymIntArrayRef shape) {
    Argument(kName, name, tensor)
        .is_float()
        .is_on(rgb.device(), "rgb")
        .has_shape(tensor.sym_sizes().equals(shape), shape);
  };
  check_rows("grad_exposure", args.grad_exposure, {images});
  check_rows("grad_color", args.grad_color, {images, isp::kColorValues});
  check_rows("activations", args.saved.activations, {images, kActivationValues});

  Call call(rgb.device());
  const Result grad_prior = call.result({images}, at::kFloat);
  const Result grads = call.result(
      {count_controllers(forward.controllers) * isp::kControllerParameters}, at::kFloat);
  if (call.has_data() && rgb.numel() == 0) {
    grads.tensor().zero_();
  } else if (call.has_data()) {
    const auto controllers = read_controllers(call, forward.controllers);
    const isp::ControllerInputs inputs = read_inputs(call, forward, controllers);
    const auto* saved = call.read_floats<isp::Activations>(args.saved.activations);
    const isp::ControllerGradients gradients{call.read_floats(args.grad_exposure),
                                             call.read_floats(args.grad_color),
                                             grad_prior.data<float>(), grads.data<float>()};
    call.run(
        [&](const auto& context) { isp::controller_backward(context, inputs, saved, gradients); });
  }
  return {grad_prior.tensor(), grads.tensor()};
}

constexpr Operator<forward_kernel> kForward("isp_controller");
constexpr Operator<backward_kernel> kBackward("isp_controller_backward");

struct Controller : Node<Controller> {
  // With an edge to the image, backward would run the whole renderer on zeros.
  using Inputs = ControllerTensors;
  using Outputs = FrameValues;
  using Saved = ControllerSaved;

  static Inputs gradients(const Saved& saved, const Outputs& upstream,
                          const Needs<Inputs>& /*needs*/) {
    return kBackward.from_backward({upstream.exposure, upstream.color, saved})
        .by_tensor(saved.controllers.parameters);
  }
};

ControllerResults autograd_kernel(const ControllerArguments& args) {
  ControllerResults results = kForward.below_autograd(args);
  add_node<Controller>({args.prior.value_or(Tensor()), args.controllers.parameters.vec()},
                       results.predicted,
                       {results.activations, args.rgb.detach(), args.controllers});
  return results;
}

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define<autograd_kernel>(library);
  kBackward.define_without_gradient(library);
}

}  // namespace controller_op
}  // namespace

ControllerResults run_controller(const ControllerArguments& args) {
  return controller_op::forward_kernel(args);
}

ControllerGradients run_controller_backward(const ControllerBackwardArguments& args) {
  return controller_op::backward_kernel(args);
}

ControllerTensors ControllerGradients::by_tensor(TensorList parameters) const {
  ControllerTensors tensors{prior};
  tensors.parameters.reserve(parameters.size());
  for (int64_t position = 0; position < std::ssize(parameters); ++position) {
    tensors.parameters.push_back(controller_op::ParameterPlace(position).view_of(all_parameters));
  }
  return tensors;
}

ControllerPrediction isp_controller(const Tensor& rgb, TensorList parameters,
                                    const ControllerOptions& options) {
  const auto [camera_idx, camera_indices] = number_or_tensor(options.camera_idx, int64_t{-1});
  FrameValues predicted =
      controller_op::kForward(
          {rgb, options.exposure_prior, {parameters, camera_indices, camera_idx}})
          .predicted;
  return {std::move(predicted.exposure), std::move(predicted.color)};
}

}  // namespace onepass::ops
