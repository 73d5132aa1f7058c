// PPISP.loss: the controller, the camera model, the photometric loss and the regulariser as one
// operator.
//
// Forward leaves the loss's gradients by the photo and by the tables. Backward is then the camera
// model's own, which scales them as it reads them.
#include <torch/csrc/autograd/functions/utils.h>

#include <string>
#include <utility>

#include "onepass/isp/apply.h"
#include "onepass/isp/photometric.h"
#include "onepass/torch/autograd_node.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/isp/arguments.h"
#include "onepass/torch/isp/controller.h"
#include "onepass/torch/isp/predicted_frames.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {
namespace camera_loss_op {

constexpr const char* kName = "isp.PPISP.loss";

// `controllers` holds the parameters of every camera's for an index tensor, of the one camera's for
// a number, and is empty where the frames' own values serve.
struct Arguments {
  ONEPASS_FIELDS((CameraArguments, camera), (TensorList, controllers), (OptionalTensor, prior),
                 (Tensor, target), (OptionalTensor, mask), (double, ssim_weight),
                 (std::string, padding), (NumberList<double>, weights),
                 (bool, with_gradient, false), (OptionalTensor, ssim_weight_tensor, std::nullopt),
                 (bool, is_for_novel_views, false));
};

// The loss's gradients by the photo and by the tables, and what the controllers found.
struct ForBackward {
  ONEPASS_FIELDS((Tensor, by_photo), (Tensor, by_tables), (PredictedFrames, predicted));
};

// `terms` holds L1, SSIM and the regulariser.
struct Results {
  ONEPASS_FIELDS((Tensor, loss), (Tensor, terms), (Tensor, photo), (ForBackward, found));
};

// The regulariser's gradients share one tensor, in the order of isp::Tables.
SymInt count_values(const CameraTables& tables) {
  return tables.exposure.sym_numel() + tables.vignetting.sym_numel() + tables.color.sym_numel() +
         tables.crf.sym_numel();
}

template <typename Float>
isp::Tables<Float> split_values(Float* values, const CameraTables& tables) {
  Float* vignetting = values + tables.exposure.numel();
  Float* color = vignetting + tables.vignetting.numel();
  return {values, vignetting, color, color + tables.color.numel()};
}

// The photo and its gradient are float32 whatever rgb is, so rgb must be too.
isp::ApplyInputs read_camera(Call& call, const CameraArguments& camera) {
  isp::ApplyInputs inputs = camera.read(kName, call, /*has_neutral_frame=*/true);
  if (camera.rgb.scalar_type() != at::kFloat) {
    inputs.rgb = call.read_strided<4>(as_float32(camera.rgb));
  }
  return inputs;
}

Results forward_kernel(const Arguments& args) {
  const CameraArguments& camera = args.camera;
  const Tensor& rgb = camera.rgb;
  const TargetArguments compared{kName, args.target, args.mask, parse_padding(kName, args.padding)};
  const SsimWeightArgument weight{kName, args.ssim_weight, args.ssim_weight_tensor};
  const ControllerUse use{args.controllers, args.mask, args.is_for_novel_views};
  const bool is_predicted = !args.controllers.empty();
  compared.check(rgb, "rgb");
  weight.check(rgb, "rgb");
  camera.check(kName);
  check_regularizer_weights(kName, args.weights);

  Call call(rgb.device());
  const Result loss = call.result({}, at::kFloat);
  const Result terms = call.result({3}, at::kFloat);
  const Result photo = call.result(rgb.sym_sizes(), at::kFloat);
  const Result by_photo = call.result_if(args.with_gradient, rgb.sym_sizes(), at::kFloat);
  const Result by_tables =
      call.result_if(args.with_gradient, {count_values(camera.tables)}, at::kFloat);
  PredictedFrames predicted = is_predicted ? PredictedFrames::of(call, camera, args.prior, use)
                                           : PredictedFrames::none(call);
  if (call.has_data()) {
    isp::ApplyInputs inputs = read_camera(call, camera);
    if (is_predicted) {
      predicted.replace_frames(call, camera, use, inputs);
    }
    const isp::PhotometricInputs images = compared.read(call, photo.tensor(), weight.read(call));
    isp::AddedRegularizer regularizer{true, args.with_gradient,
                                      read_regularizer(call, camera.tables, args.weights)};
    if (args.with_gradient) {
      const auto parts = split_values(by_tables.data<float>(), camera.tables);
      regularizer.gradients = {{parts.exposure}, {parts.vignetting}, {parts.color}, {parts.crf}};
    }
    call.run([&](const auto& context) {
      if (rgb.numel() > 0) {
        isp::apply_forward(context, inputs, photo.data());
      }
      isp::photometric_forward(
          context, images, regularizer,
          {loss.data<float>(), terms.data<isp::LossTerms>(), by_photo.data<float>()});
    });
  }
  return {loss.tensor(),
          terms.tensor(),
          photo.tensor(),
          {by_photo.tensor(), by_tables.tensor(), std::move(predicted)}};
}

struct SavedStep {
  ONEPASS_FIELDS((CameraArguments, camera), (TensorList, controllers), (ForBackward, found),
                 (OptionalTensor, mask),  // which only the controllers need again
                 (bool, is_for_novel_views));
};

struct BackwardArguments {
  ONEPASS_FIELDS((Tensor, grad_loss), (ImageAndTables, wanted), (SavedStep, saved));
};

// In float32. Those that are not wanted are empty, and those of absent controllers undefined.
struct Gradients {
  ONEPASS_FIELDS((Tensor, rgb), (CameraTables, tables), (ControllerGradients, controllers));
};

// With a controller, the frames' tables have the regulariser's gradient, and an image's only if it
// kept its frame's values. `by_row` is for the rows of the PredictedFrames.
Tensor own_frames_gradient(const Tensor& by_row, int64_t images, const Tensor& of_regularizer,
                           const Tensor& grad_loss) {
  Tensor gradient = of_regularizer.mul(grad_loss.reshape({}));
  return by_row.size(0) > images ? gradient.add_(by_row.slice(0, images)) : gradient;
}

Gradients backward_kernel(const BackwardArguments& args) {
  const CameraArguments& camera = args.saved.camera;
  const CameraTables& tables = camera.tables;
  const Tensor& rgb = camera.rgb;
  const ForBackward& found = args.saved.found;
  const PredictedFrames& predicted = found.predicted;
  const ControllerUse use{args.saved.controllers, args.saved.mask, args.saved.is_for_novel_views};
  const auto [wants_rgb, wants_tables] = args.wanted;
  const bool is_predicted = !use.parameters.empty();
  const SymInt images = count_images(rgb);
  camera.check(kName);
  Argument(kName, "rgb", rgb).has_shape(rgb.sym_size(-1) == 3, "three channels");
  Argument(kName, "grad_loss", args.grad_loss).is_float().is_single().is_on(rgb.device(), "rgb");
  check_saved(kName, "by_photo", found.by_photo, rgb.sym_sizes(), rgb.device());
  check_saved(kName, "by_tables", found.by_tables, {count_values(tables)}, rgb.device());
  if (is_predicted) {
    predicted.check(kName, camera, use);
  }

  Call call(rgb.device());
  const auto like = [&](const Tensor& table, bool is_wanted) {
    return call.result_if(is_wanted, table.sym_sizes(), at::kFloat);
  };
  const bool sums = wants_tables || is_predicted;
  const Result grad_rgb = like(rgb, wants_rgb);
  const TableResults summed{
      like(is_predicted ? predicted.predicted_exposure : tables.exposure, sums),
      like(tables.vignetting, sums),
      like(is_predicted ? predicted.predicted_color : tables.color, sums), like(tables.crf, sums)};
  if (call.has_data()) {
    isp::ApplyInputs inputs = read_camera(call, camera);
    isp::ApplyGradients gradients{grad_rgb.data(), summed.floats(),
                                  split_values(call.read_floats(found.by_tables), tables),
                                  call.read_floats(args.grad_loss)};
    if (is_predicted) {
      predicted.replace_frames(call, camera, use, inputs);
      gradients.added.exposure = gradients.added.color = nullptr;
    }
    const isp::ImageView upstream = call.read_strided<4>(found.by_photo);
    call.run(
        [&](const auto& context) { isp::apply_backward(context, inputs, upstream, gradients); });
  }
  if (!is_predicted) {
    return {grad_rgb.tensor(),
            summed.tensors(),
            {like(rgb, false).tensor(), like(rgb, false).tensor()}};
  }

  const auto of_images = [&](const Result& table) {
    return use.may_keep_frames(camera) ? table.tensor().narrow_symint(0, 0, images)
                                       : table.tensor();
  };
  ControllerGradients of_controllers = run_controller_backward(
      {of_images(summed.exposure),
       of_images(summed.color),
       {predicted.activations, use.view_of(call, rgb), use.controllers(camera)}});
  const auto of_frames = [&, is_wanted = wants_tables](const Result& by_row, const Tensor& table,
                                                       const SymInt& start) {
    if (!is_wanted || !call.has_data()) {
      return like(table, is_wanted).tensor();
    }
    const Tensor of_regularizer = found.by_tables.narrow(0, start.expect_int(), table.numel());
    return own_frames_gradient(by_row.tensor(), images.expect_int(),
                               of_regularizer.reshape(table.sizes()), args.grad_loss);
  };
  const SymInt color_start = tables.exposure.sym_numel() + tables.vignetting.sym_numel();
  return {grad_rgb.tensor(),
          {of_frames(summed.exposure, tables.exposure, 0), summed.vignetting.tensor(),
           of_frames(summed.color, tables.color, color_start), summed.crf.tensor()},
          std::move(of_controllers)};
}

constexpr Operator<forward_kernel> kForward("isp_camera_loss");
constexpr Operator<backward_kernel> kBackward("isp_camera_loss_backward");

struct WholeStep : Node<WholeStep> {
  struct Inputs {
    ONEPASS_FIELDS((Tensor, rgb), (CameraTables, tables), (ControllerTensors, controllers));
  };
  using Outputs = Tensor;
  using Saved = SavedStep;

  static Inputs gradients(Saved saved, Tensor upstream, const Needs<Inputs>& needs) {
    const ImageAndTables wanted{needs(&Inputs::rgb), needs(&Inputs::tables)};
    const TensorList controllers = saved.controllers;
    Gradients found = kBackward.from_backward({std::move(upstream), wanted, std::move(saved)});
    return {std::move(found.rgb), std::move(found.tables),
            found.controllers.by_tensor(controllers)};
  }
};

Results autograd_kernel(Arguments args) {
  Argument(kName, "target", args.target).needs_no_gradient();
  if (args.camera.pixel_coords.has_value()) {
    Argument(kName, "pixel_coords", *args.camera.pixel_coords).needs_no_gradient();
  }
  if (args.ssim_weight_tensor.has_value()) {
    Argument(kName, "ssim_weight", *args.ssim_weight_tensor).needs_no_gradient();
  }
  const bool is_predicted = !args.controllers.empty();
  if (!is_predicted) {
    args.prior.reset();
  }
  const auto& [exposure, vignetting, color, crf] = args.camera.tables;
  args.with_gradient = args.with_gradient || torch::autograd::compute_requires_grad(
                                                 args.camera.rgb, exposure, vignetting, color, crf,
                                                 args.prior, args.controllers);
  Results results = kForward.below_autograd(args);
  WholeStep::Inputs inputs{
      args.camera.rgb, args.camera.tables, {args.prior.value_or(Tensor()), args.controllers.vec()}};
  add_node<WholeStep>(std::move(inputs), results.loss,
                      {std::move(args.camera), args.controllers, results.found,
                       is_predicted ? args.mask : std::nullopt, args.is_for_novel_views});
  return results;
}

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define<autograd_kernel>(library);
  kBackward.define_without_gradient(library);
}

}  // namespace camera_loss_op
}  // namespace

CameraLoss isp_camera_loss(const Tensor& rgb, const Tensor& target, const Tensor& exposure,
                           const Tensor& vignetting, const Tensor& color, const Tensor& crf,
                           const CameraLossOptions& options) {
  const PhotometricOptions& photometric = options.photometric;
  const camera_loss_op::Results results = camera_loss_op::kForward(
      {.camera = CameraArguments::of(rgb, {exposure, vignetting, color, crf}, options.camera),
       .controllers = options.controllers,
       .prior = options.exposure_prior,
       .target = target,
       .mask = photometric.ssim.mask,
       .ssim_weight = photometric.ssim_weight,
       .padding = photometric.ssim.padding,
       .weights = as_weights(options.regularizer)});
  return {.loss = results.loss,
          .image = results.photo,
          .l1 = results.terms[0],
          .ssim = results.terms[1],
          .regularization = results.terms[2]};
}

}  // namespace onepass::ops
