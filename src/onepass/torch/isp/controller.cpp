// The camera model's controller: checks, dispatch and autograd.
#include "onepass/torch/isp/controller.h"

#include <tuple>
#include <vector>

#include "onepass/isp/controller.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/isp/arguments.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {

using at::Tensor;
using c10::SymInt;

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

struct Arguments {
  const Tensor& rgb;
  const OptionalTensor& prior;
  at::TensorList parameters;
  IndexArgument camera;
  bool skips_untrained;

  Arguments(const Tensor& rgb, const OptionalTensor& prior, at::TensorList parameters,
            const OptionalTensor& camera_indices, const SymInt& camera_idx, bool skips_untrained)
      : rgb(rgb),
        prior(prior),
        parameters(parameters),
        camera{kName, camera_indices, camera_idx, "camera_idx", "cameras"},
        skips_untrained(skips_untrained) {}

  [[nodiscard]] SymInt images() const { return rgb.dim() == 4 ? rgb.sym_size(0) : 1; }
  [[nodiscard]] int64_t controllers() const {
    return std::ssize(parameters) / kTensorsPerController;
  }
};

void check(const Arguments& args) {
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
        .has_shape(prior.dim() == 0 || prior.sym_sizes().equals({args.images()}) ||
                       prior.sym_sizes().equals({1}),
                   "one value, or [", args.images(), "]: one for each image");
  }
  args.camera.check(rgb);
  const int64_t count = std::ssize(args.parameters);
  TORCH_CHECK_VALUE(count > 0 && count % kTensorsPerController == 0, "onepass.", kName,
                    ": there are ", count, " parameters, expected 16 for each camera");
  for (int64_t position = 0; position < count; ++position) {
    const Tensor& parameter = args.parameters[position];
    const c10::SymDimVector shape = ParameterPlace(position).shape();
    Argument(kName, "parameters", parameter, position)
        .is_float()
        .is_on(rgb.device(), "rgb")
        .has_shape(parameter.sym_sizes().equals(shape), c10::SymIntArrayRef(shape));
  }
}

std::vector<isp::Controller> read_controllers(Call& call, const Arguments& args) {
  std::vector<isp::Controller> controllers(args.controllers());
  for (int64_t position = 0; position < std::ssize(args.parameters); ++position) {
    const ParameterPlace place(position);
    isp::Layer& layer = controllers[place.controller][place.layer];
    (place.is_bias ? layer.bias : layer.weight) = call.read_floats(args.parameters[position]);
  }
  return controllers;
}

isp::ControllerInputs read_inputs(Call& call, const Arguments& args,
                                  const std::vector<isp::Controller>& controllers) {
  isp::ControllerInputs inputs{call.read_strided<4>(args.rgb),
                               {},
                               controllers,
                               args.camera.read(call, args.controllers(), args.rgb),
                               args.skips_untrained};
  if (args.prior.has_value()) {
    inputs.prior = call.read_strided<1>(as_float32(*args.prior));
  }
  return inputs;
}

// The exposures, the colours, and the activations that backward needs.
std::tuple<Tensor, Tensor, Tensor> forward_kernel(const Tensor& rgb, const OptionalTensor& prior,
                                                  at::TensorList parameters,
                                                  const OptionalTensor& camera_indices,
                                                  SymInt camera_idx, bool skips_untrained) {
  const Arguments args(rgb, prior, parameters, camera_indices, camera_idx, skips_untrained);
  check(args);
  Call call(rgb.device());
  const Result exposure = call.result({args.images()}, at::kFloat);
  const Result color = call.result({args.images(), isp::kColorValues}, at::kFloat);
  const Result activations = call.result({args.images(), kActivationValues}, at::kFloat);
  if (call.has_data() && rgb.numel() > 0) {
    const auto controllers = read_controllers(call, args);
    const isp::ControllerInputs inputs = read_inputs(call, args, controllers);
    const isp::Predictions predictions{exposure.data<float>(), color.data<float>(),
                                       activations.data<isp::Activations>()};
    call.run([&](const auto& context) { isp::controller_forward(context, inputs, predictions); });
  }
  return {exposure.tensor(), color.tensor(), activations.tensor()};
}

// Each image's gradient by its prior, and those of all the parameters in one tensor.
std::tuple<Tensor, Tensor> backward_kernel(const Tensor& grad_exposure, const Tensor& grad_color,
                                           const Tensor& activations, const Tensor& rgb,
                                           at::TensorList parameters,
                                           const OptionalTensor& camera_indices, SymInt camera_idx,
                                           bool skips_untrained) {
  const OptionalTensor no_prior;
  const Arguments args(rgb, no_prior, parameters, camera_indices, camera_idx, skips_untrained);
  check(args);
  const auto check_rows = [&](const char* name, const Tensor& tensor, c10::SymIntArrayRef shape) {
    Argument(kName, name, tensor)
        .is_float()
        .is_on(rgb.device(), "rgb")
        .has_shape(tensor.sym_sizes().equals(shape), shape);
  };
  check_rows("grad_exposure", grad_exposure, {args.images()});
  check_rows("grad_color", grad_color, {args.images(), isp::kColorValues});
  check_rows("activations", activations, {args.images(), kActivationValues});

  Call call(rgb.device());
  const Result grad_prior = call.result({args.images()}, at::kFloat);
  const Result grads = call.result({args.controllers() * isp::kControllerParameters}, at::kFloat);
  if (call.has_data() && rgb.numel() == 0) {
    grads.tensor().zero_();
  } else if (call.has_data()) {
    const auto controllers = read_controllers(call, args);
    const isp::ControllerInputs inputs = read_inputs(call, args, controllers);
    const auto* saved = call.read_floats<isp::Activations>(activations);
    const isp::ControllerGradients gradients{call.read_floats(grad_exposure),
                                             call.read_floats(grad_color), grad_prior.data<float>(),
                                             grads.data<float>()};
    call.run(
        [&](const auto& context) { isp::controller_backward(context, inputs, saved, gradients); });
  }
  return {grad_prior.tensor(), grads.tensor()};
}

constexpr Operator<forward_kernel> kForward(
    "isp_controller",
    "(Tensor rgb, Tensor? prior, Tensor[] parameters, Tensor? camera_indices, SymInt camera_idx, "
    "bool skips_untrained=False) -> (Tensor, Tensor, Tensor)");
constexpr Operator<backward_kernel> kBackward(
    "isp_controller_backward",
    "(Tensor grad_exposure, Tensor grad_color, Tensor activations, Tensor rgb, "
    "Tensor[] parameters, Tensor? camera_indices, SymInt camera_idx, bool skips_untrained) "
    "-> (Tensor, Tensor)");

// What gets no gradient, in a wrapper that autograd does not look into. With an edge to the image,
// backward would run the whole renderer on zeros.
struct Constants {
  const Tensor& rgb;
  const OptionalTensor& camera_indices;
  const SymInt& camera_idx;
  bool skips_untrained;
};

struct Controller : torch::autograd::Function<Controller> {
  static variable_list forward(AutogradContext* ctx, const OptionalTensor& prior,
                               at::TensorList parameters, const Constants& constants) {
    const auto& [rgb, camera_indices, camera_idx, skips_untrained] = constants;
    auto [exposure, color, activations] = kForward.below_autograd(
        rgb, prior, parameters, camera_indices, camera_idx, skips_untrained);
    variable_list saved{activations, rgb.detach(), camera_indices.value_or(Tensor())};
    saved.insert(saved.end(), parameters.begin(), parameters.end());
    ctx->save_for_backward(std::move(saved));
    ctx->saved_data["camera"] = camera_idx;
    ctx->saved_data["skips_untrained"] = skips_untrained;
    ctx->saved_data["has_prior"] = prior.has_value();
    ctx->mark_non_differentiable({activations});
    ctx->set_materialize_grads(false);  // or every backward would fill the activations' with zeros
    return {exposure, color, activations};
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& upstream) {
    const variable_list saved = ctx->get_saved_variables();
    const Tensor& activations = saved[0];
    const at::TensorList parameters = at::TensorList(saved).slice(3);
    const SymInt images = activations.sym_size(0);
    const auto or_zeros = [&](const Tensor& grad, c10::SymIntArrayRef shape) {
      return grad.defined() ? grad : activations.new_zeros_symint(shape);
    };
    const auto [grad_prior, all_gradients] = kBackward.from_backward(
        or_zeros(upstream[0], {images}), or_zeros(upstream[1], {images, isp::kColorValues}),
        activations, saved[1], parameters, if_defined(saved[2]),
        ctx->saved_data["camera"].toSymInt(), ctx->saved_data["skips_untrained"].toBool());
    // Autograd sums it for a prior that the images share.
    variable_list grads{ctx->saved_data["has_prior"].toBool() ? grad_prior : Tensor()};
    append_controller_gradients(all_gradients, std::ssize(parameters), grads);
    grads.emplace_back();  // the constants
    return grads;
  }
};

std::tuple<Tensor, Tensor, Tensor> autograd_kernel(const Tensor& rgb, const OptionalTensor& prior,
                                                   at::TensorList parameters,
                                                   const OptionalTensor& camera_indices,
                                                   SymInt camera_idx, bool skips_untrained) {
  const variable_list results = Controller::apply(
      prior, parameters, Constants{rgb, camera_indices, camera_idx, skips_untrained});
  return {results[0], results[1], results[2]};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define(library, autograd_kernel);
  kBackward.define_without_gradient(library);
}

std::tuple<Tensor, Tensor, Tensor> run_controller(const Tensor& rgb, const OptionalTensor& prior,
                                                  at::TensorList parameters,
                                                  const OptionalTensor& camera_indices,
                                                  bool skips_untrained) {
  return forward_kernel(rgb, prior, parameters, camera_indices, 0, skips_untrained);
}

std::tuple<Tensor, Tensor> run_controller_backward(const Tensor& grad_exposure,
                                                   const Tensor& grad_color,
                                                   const Tensor& activations, const Tensor& rgb,
                                                   at::TensorList parameters,
                                                   const OptionalTensor& camera_indices,
                                                   bool skips_untrained) {
  return backward_kernel(grad_exposure, grad_color, activations, rgb, parameters, camera_indices, 0,
                         skips_untrained);
}

void append_controller_gradients(const Tensor& all_gradients, int64_t parameters,
                                 std::vector<Tensor>& gradients) {
  for (int64_t position = 0; position < parameters; ++position) {
    gradients.push_back(ParameterPlace(position).view_of(all_gradients));
  }
}

ControllerPrediction isp_controller(const Tensor& rgb, at::TensorList parameters,
                                    const ControllerOptions& options) {
  const auto [camera_idx, camera_indices] = number_or_tensor(options.camera_idx, int64_t{-1});
  auto [exposure, color, activations] =
      kForward(rgb, options.exposure_prior, parameters, camera_indices, camera_idx, false);
  return {std::move(exposure), std::move(color)};
}

}  // namespace onepass::ops
