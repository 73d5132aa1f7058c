// PPISP.loss: the controller, the camera model, the photometric loss and the regulariser as one
// operator.
//
// Forward leaves the loss's gradients by the photo and by the tables. Backward is then the camera
// model's own, which scales them as it reads them.
#include <torch/csrc/autograd/functions/utils.h>

#include <array>
#include <tuple>
#include <vector>

#include "onepass/isp/apply.h"
#include "onepass/isp/photometric.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/isp/arguments.h"
#include "onepass/torch/isp/controller.h"
#include "onepass/torch/isp/predicted_frames.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {

using at::Tensor;
using c10::SymInt;

constexpr const char* kName = "isp.PPISP.loss";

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
isp::ApplyInputs read_camera(Call& call, const CameraArguments& args) {
  isp::ApplyInputs inputs = args.read(call);
  if (args.rgb.scalar_type() != at::kFloat) {
    inputs.rgb = call.read_strided<4>(as_float32(args.rgb));
  }
  return inputs;
}

// The loss; L1, SSIM and the regulariser; the photo; and then what backward needs: the gradients by
// the photo and by the tables, and the PredictedFrames.
using Results = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

// `controllers` holds the parameters of every camera's for an index tensor, of the one camera's for
// a number, and is empty where the frames' own values serve.
Results forward_kernel(const Tensor& rgb, const Tensor& exposure, const Tensor& vignetting,
                       const Tensor& color, const Tensor& crf, const OptionalTensor& pixel_coords,
                       const OptionalTensor& camera_indices, const OptionalTensor& frame_indices,
                       SymInt camera_idx, SymInt frame_idx, c10::SymIntArrayRef resolution,
                       at::TensorList controllers, const OptionalTensor& prior,
                       const Tensor& target, const OptionalTensor& mask, double ssim_weight,
                       SchemaString padding, at::ArrayRef<double> weights, bool with_gradient,
                       const OptionalTensor& ssim_weight_tensor, bool is_for_novel_views) {
  const CameraArguments camera(kName, rgb, exposure, vignetting, color, crf, pixel_coords,
                               camera_indices, frame_indices, camera_idx, frame_idx, resolution,
                               true);
  const TargetArguments compared{kName, target, mask, parse_padding(kName, padding)};
  const SsimWeightArgument weight{kName, ssim_weight, ssim_weight_tensor};
  const ControllerUse use{controllers, mask, is_for_novel_views};
  compared.check(rgb, "rgb");
  weight.check(rgb, "rgb");
  camera.check();
  check_regularizer_weights(kName, weights);

  Call call(rgb.device());
  const Result loss = call.result({}, at::kFloat);
  const Result terms = call.result({3}, at::kFloat);
  const Result photo = call.result(rgb.sym_sizes(), at::kFloat);
  const Result by_photo = call.result_if(with_gradient, rgb.sym_sizes(), at::kFloat);
  const Result by_tables =
      call.result_if(with_gradient, {count_values(camera.tables())}, at::kFloat);
  const PredictedFrames predicted = controllers.empty()
                                        ? PredictedFrames::none(call)
                                        : PredictedFrames::of(call, camera, prior, use);
  if (call.has_data()) {
    isp::ApplyInputs inputs = read_camera(call, camera);
    if (!controllers.empty()) {
      predicted.replace_frames(call, camera, use, inputs);
    }
    const isp::PhotometricInputs images = compared.read(call, photo.tensor(), weight.read(call));
    isp::AddedRegularizer regularizer{true, with_gradient,
                                      read_regularizer(call, camera.tables(), weights)};
    if (with_gradient) {
      const auto parts = split_values(by_tables.data<float>(), camera.tables());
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
  return {loss.tensor(),     terms.tensor(),     photo.tensor(),
          by_photo.tensor(), by_tables.tensor(), predicted.exposure,
          predicted.color,   predicted.rows,     predicted.activations};
}

// With a controller, the frames' tables have the regulariser's gradient, and an image's only if it
// kept its frame's values. `by_row` is for the rows of the PredictedFrames.
Tensor own_frames_gradient(const Tensor& by_row, int64_t images, const Tensor& of_regularizer,
                           const Tensor& grad_loss) {
  Tensor gradient = of_regularizer.mul(grad_loss.reshape({}));
  return by_row.size(0) > images ? gradient.add_(by_row.slice(0, images)) : gradient;
}

// The gradients by rgb, the four tables, the prior and the controllers, in float32. Those that
// `wanted` (the image, the tables) leaves out come back empty.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> backward_kernel(
    const Tensor& grad_loss, std::array<bool, 2> wanted, const Tensor& rgb, const Tensor& exposure,
    const Tensor& vignetting, const Tensor& color, const Tensor& crf,
    const OptionalTensor& pixel_coords, const OptionalTensor& camera_indices,
    const OptionalTensor& frame_indices, SymInt camera_idx, SymInt frame_idx,
    c10::SymIntArrayRef resolution, at::TensorList controllers, const Tensor& by_photo,
    const Tensor& by_tables, const Tensor& predicted_exposure, const Tensor& predicted_color,
    const Tensor& predicted_rows, const Tensor& activations, const OptionalTensor& mask,
    bool is_for_novel_views) {
  const CameraArguments camera(kName, rgb, exposure, vignetting, color, crf, pixel_coords,
                               camera_indices, frame_indices, camera_idx, frame_idx, resolution,
                               true);
  const PredictedFrames predicted{predicted_exposure, predicted_color, predicted_rows, activations};
  const ControllerUse use{controllers, mask, is_for_novel_views};
  const bool is_predicted = !controllers.empty();
  const SymInt images = count_images(rgb);
  camera.check();
  Argument(kName, "rgb", rgb).has_shape(rgb.sym_size(-1) == 3, "three channels");
  Argument(kName, "grad_loss", grad_loss).is_float().is_single().is_on(rgb.device(), "rgb");
  check_saved(kName, "by_photo", by_photo, rgb.sym_sizes(), rgb.device());
  check_saved(kName, "by_tables", by_tables, {count_values(camera.tables())}, rgb.device());
  if (is_predicted) {
    predicted.check(camera, use);
  }

  Call call(rgb.device());
  const auto like = [&](const Tensor& table, bool is_wanted) {
    return call.result_if(is_wanted, table.sym_sizes(), at::kFloat);
  };
  const bool sums = wanted[1] || is_predicted;
  const Result grad_rgb = like(rgb, wanted[0]);
  const std::array tables{like(is_predicted ? predicted_exposure : exposure, sums),
                          like(vignetting, sums),
                          like(is_predicted ? predicted_color : color, sums), like(crf, sums)};
  if (call.has_data()) {
    isp::ApplyInputs inputs = read_camera(call, camera);
    isp::ApplyGradients gradients{grad_rgb.data(),
                                  {tables[0].data<float>(), tables[1].data<float>(),
                                   tables[2].data<float>(), tables[3].data<float>()},
                                  split_values(call.read_floats(by_tables), camera.tables()),
                                  call.read_floats(grad_loss)};
    if (is_predicted) {
      predicted.replace_frames(call, camera, use, inputs);
      gradients.added.exposure = gradients.added.color = nullptr;
    }
    const isp::ImageView upstream = call.read_strided<4>(by_photo);
    call.run(
        [&](const auto& context) { isp::apply_backward(context, inputs, upstream, gradients); });
  }
  if (!is_predicted) {
    return {grad_rgb.tensor(),        tables[0].tensor(), tables[1].tensor(),
            tables[2].tensor(),       tables[3].tensor(), like(rgb, false).tensor(),
            like(rgb, false).tensor()};
  }

  const auto of_images = [&](const Result& table) {
    return use.may_keep_frames(camera) ? table.tensor().narrow_symint(0, 0, images)
                                       : table.tensor();
  };
  auto [grad_prior, grad_controllers] = run_controller_backward(
      of_images(tables[0]), of_images(tables[2]), activations, use.view_of(call, rgb), controllers,
      camera_indices, is_for_novel_views);
  const auto of_frames = [&](const Result& by_row, const Tensor& table, const SymInt& start) {
    if (!wanted[1] || !call.has_data()) {
      return like(table, wanted[1]).tensor();
    }
    const Tensor of_regularizer = by_tables.narrow(0, start.expect_int(), table.numel());
    return own_frames_gradient(by_row.tensor(), images.expect_int(),
                               of_regularizer.reshape(table.sizes()), grad_loss);
  };
  return {grad_rgb.tensor(),
          of_frames(tables[0], exposure, 0),
          tables[1].tensor(),
          of_frames(tables[2], color, exposure.sym_numel() + vignetting.sym_numel()),
          tables[3].tensor(),
          std::move(grad_prior),
          std::move(grad_controllers)};
}

constexpr Operator<forward_kernel> kForward(
    "isp_camera_loss",
    "(" ONEPASS_CAMERA_INPUTS
    ", Tensor[] controllers, Tensor? prior, Tensor target, Tensor? mask, float ssim_weight, "
    "str padding, float[] weights, bool with_gradient=False, Tensor? ssim_weight_tensor=None, "
    "bool is_for_novel_views=False) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
constexpr Operator<backward_kernel> kBackward(
    "isp_camera_loss_backward",
    "(Tensor grad_loss, bool[2] wanted, " ONEPASS_CAMERA_INPUTS
    ", Tensor[] controllers, Tensor by_photo, Tensor by_tables, Tensor predicted_exposure, "
    "Tensor predicted_color, Tensor predicted_rows, Tensor activations, Tensor? mask, "
    "bool is_for_novel_views) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");

// The node's one output is the loss. The other results go round autograd, which would spend host
// time on each.
struct LossNode : torch::autograd::Function<LossNode> {
  enum Number : uint8_t { kHasPrior, kIsForNovelViews, kCamera, kFrame, kResolution };
  static constexpr size_t kImageAndTables = 5;
  static constexpr size_t kSavedBeforeControllers = 15;

  template <typename Run>
  static Tensor forward(AutogradContext* ctx, const Tensor& rgb, const Tensor& exposure,
                        const Tensor& vignetting, const Tensor& color, const Tensor& crf,
                        const OptionalTensor& prior, at::TensorList controllers,
                        const CameraArguments& args, const ControllerUse& use, const Run& run) {
    const auto& [loss, terms, photo, by_photo, by_tables, predicted_exposure, predicted_color,
                 predicted_rows, activations] = run();
    variable_list saved{rgb,
                        exposure,
                        vignetting,
                        color,
                        crf,
                        args.pixel_coords.value_or(Tensor()),
                        args.camera.tensor.value_or(Tensor()),
                        args.frame.tensor.value_or(Tensor()),
                        by_photo,
                        by_tables,
                        predicted_exposure,
                        predicted_color,
                        predicted_rows,
                        activations,
                        controllers.empty() ? Tensor() : use.mask.value_or(Tensor())};
    saved.insert(saved.end(), controllers.begin(), controllers.end());
    ctx->save_for_backward(std::move(saved));
    c10::SmallVector<SymInt, kResolution + 2> numbers{prior.has_value() ? 1 : 0,
                                                      use.is_for_novel_views ? 1 : 0,
                                                      args.camera.number, args.frame.number};
    numbers.append(args.resolution.begin(), args.resolution.end());
    ctx->saved_data["numbers"] = c10::SymIntArrayRef(numbers);
    return loss;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& upstream) {
    const variable_list saved = ctx->get_saved_variables();
    const at::TensorList controllers = at::TensorList(saved).slice(kSavedBeforeControllers);
    const std::vector<SymInt> numbers = ctx->saved_data["numbers"].toSymIntVector();
    const std::array wanted{ctx->needs_input_grad(0),
                            ctx->needs_input_grad({{1, kImageAndTables}})};
    variable_list grads(kImageAndTables + 1);
    Tensor of_controllers;
    std::tie(grads[0], grads[1], grads[2], grads[3], grads[4], grads[5], of_controllers) =
        kBackward.from_backward(upstream[0], wanted, saved[0], saved[1], saved[2], saved[3],
                                saved[4], if_defined(saved[5]), if_defined(saved[6]),
                                if_defined(saved[7]), numbers[kCamera], numbers[kFrame],
                                c10::SymIntArrayRef(numbers).slice(kResolution), controllers,
                                saved[8], saved[9], saved[10], saved[11], saved[12], saved[13],
                                if_defined(saved[14]), numbers[kIsForNovelViews] == 1);
    for (size_t input = 0; input < kImageAndTables; ++input) {
      if (!ctx->needs_input_grad(input)) {
        grads[input].reset();
      }
    }
    if (numbers[kHasPrior] == 0) {
      grads.back().reset();
    }
    append_controller_gradients(of_controllers, std::ssize(controllers), grads);
    grads.resize(grads.size() + 3);  // the last three arguments
    return grads;
  }
};

Results autograd_kernel(const Tensor& rgb, const Tensor& exposure, const Tensor& vignetting,
                        const Tensor& color, const Tensor& crf, const OptionalTensor& pixel_coords,
                        const OptionalTensor& camera_indices, const OptionalTensor& frame_indices,
                        SymInt camera_idx, SymInt frame_idx, c10::SymIntArrayRef resolution,
                        at::TensorList controllers, const OptionalTensor& prior,
                        const Tensor& target, const OptionalTensor& mask, double ssim_weight,
                        SchemaString padding, at::ArrayRef<double> weights, bool with_gradient,
                        const OptionalTensor& ssim_weight_tensor, bool is_for_novel_views) {
  Argument(kName, "target", target).needs_no_gradient();
  if (pixel_coords.has_value()) {
    Argument(kName, "pixel_coords", *pixel_coords).needs_no_gradient();
  }
  if (ssim_weight_tensor.has_value()) {
    Argument(kName, "ssim_weight", *ssim_weight_tensor).needs_no_gradient();
  }
  const OptionalTensor used_prior = controllers.empty() ? std::nullopt : prior;
  with_gradient =
      with_gradient || torch::autograd::compute_requires_grad(rgb, exposure, vignetting, color, crf,
                                                              used_prior, controllers);
  const CameraArguments args(kName, rgb, exposure, vignetting, color, crf, pixel_coords,
                             camera_indices, frame_indices, camera_idx, frame_idx, resolution,
                             true);
  Results results;
  const auto run = [&]() -> const Results& {
    return results = kForward.below_autograd(rgb, exposure, vignetting, color, crf, pixel_coords,
                                             camera_indices, frame_indices, camera_idx, frame_idx,
                                             resolution, controllers, used_prior, target, mask,
                                             ssim_weight, padding, weights, with_gradient,
                                             ssim_weight_tensor, is_for_novel_views);
  };
  Tensor loss = LossNode::apply(rgb, exposure, vignetting, color, crf, used_prior, controllers,
                                args, ControllerUse{controllers, mask, is_for_novel_views}, run);
  std::get<0>(results) = std::move(loss);
  return results;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define(library, autograd_kernel);
  kBackward.define_without_gradient(library);
}

CameraLoss isp_camera_loss(const Tensor& rgb, const Tensor& target, const Tensor& exposure,
                           const Tensor& vignetting, const Tensor& color, const Tensor& crf,
                           const CameraLossOptions& options) {
  const Placement where(options.camera);
  const PhotometricOptions& photometric = options.photometric;
  const Results results = kForward(
      rgb, exposure, vignetting, color, crf, options.camera.pixel_coords, where.camera_indices,
      where.frame_indices, where.camera_idx, where.frame_idx, where.resolution, options.controllers,
      options.exposure_prior, target, photometric.ssim.mask, photometric.ssim_weight,
      photometric.ssim.padding, as_weights(options.regularizer), false, std::nullopt, false);
  const Tensor& terms = std::get<1>(results);
  return {std::get<0>(results), std::get<2>(results), terms[0], terms[1], terms[2]};
}

}  // namespace onepass::ops
