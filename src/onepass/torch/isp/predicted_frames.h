// What the controllers put in the place of the frames' tables: a row for each image. An index
// tensor may leave some images their frames' values, so then those rows follow, and `rows` chooses.
#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/where.h>

#include "onepass/isp/apply.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/isp/arguments.h"
#include "onepass/torch/isp/controller.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {

inline c10::SymInt count_images(const at::Tensor& rgb) {
  return rgb.dim() == 4 ? rgb.sym_size(0) : 1;
}

// How one call uses the controllers.
struct ControllerUse {
  at::TensorList parameters;
  const OptionalTensor& mask;
  // Whether only images with no frame are predicted, and only by controllers that have trained.
  bool is_for_novel_views;

  [[nodiscard]] bool may_keep_frames(const CameraArguments& args) const {
    return args.camera.tensor.has_value() ||
           (is_for_novel_views && (args.frame.tensor.has_value() || args.frame.number != -1));
  }

  // What the controllers see. A pixel that the mask leaves out must not affect them, and black in
  // its place would pass for a darker view, so it takes the mean colour of the others.
  [[nodiscard]] at::Tensor view_of(const Call& call, const at::Tensor& rgb) const {
    if (!mask.has_value() || !call.has_data()) {
      return rgb;
    }
    const at::Tensor kept = mask->to(at::kBool).unsqueeze(-1);
    // In two steps, which a CPU rounds alike on any number of threads.
    const at::Tensor total = at::where(kept, rgb, 0).sum(-3, true, at::kFloat).sum(-2, true);
    return at::where(kept, rgb, total.div(kept.sum({-3, -2}, true)));
  }
};

struct PredictedFrames {
  at::Tensor exposure, color, rows, activations;

  static PredictedFrames none(const Call& call) {
    const auto empty = [&] { return call.result({0}, at::kFloat).tensor(); };
    return {empty(), empty(), empty(), empty()};
  }

  static PredictedFrames of(const Call& call, const CameraArguments& args,
                            const OptionalTensor& prior, const ControllerUse& use) {
    auto [exposure, color, activations] =
        run_controller(use.view_of(call, args.rgb), prior, use.parameters, args.camera.tensor,
                       use.is_for_novel_views);
    const bool has_rows = use.may_keep_frames(args);
    const c10::SymInt images = count_images(args.rgb);
    const at::Tensor rows = call.result_if(has_rows, {images}, at::kLong).tensor();
    if (!has_rows) {
      return {exposure, color, rows, activations};
    }
    const c10::SymInt length = images + args.exposure.sym_size(0);
    PredictedFrames all{call.result({length}, at::kFloat).tensor(),
                        call.result({length, isp::kColorValues}, at::kFloat).tensor(), rows,
                        activations};
    if (call.has_data()) {
      at::cat_out(all.exposure, {exposure, as_float32(args.exposure)});
      at::cat_out(all.color, {color, as_float32(args.color)});
      all.choose_rows(args, use);
    }
    return all;
  }

  void check(const CameraArguments& args, const ControllerUse& use) const {
    const c10::SymInt images = count_images(args.rgb);
    const bool has_rows = use.may_keep_frames(args);
    const c10::SymInt length = has_rows ? images + args.exposure.sym_size(0) : images;
    check_saved(args.op, "predicted_exposure", exposure, {length}, args.rgb.device());
    check_saved(args.op, "predicted_color", color, {length, isp::kColorValues}, args.rgb.device());
    Argument(args.op, "predicted_rows", rows)
        .has_dtype({at::kLong}, "int64")
        .is_on(args.rgb.device(), "rgb")
        .has_shape(!has_rows || rows.sym_numel() == images, images);
  }

  void replace_frames(Call& call, const CameraArguments& args, const ControllerUse& use,
                      isp::ApplyInputs& inputs) const {
    inputs.tables.exposure = call.read_floats(exposure);
    inputs.tables.color = call.read_floats(color);
    inputs.frame = {exposure.size(0), 0};
    if (use.may_keep_frames(args)) {
      inputs.frame.per_image = call.read_indices(rows);
    } else if (inputs.images() > 1) {
      inputs.frame.per_image = call.read_indices(at::arange(inputs.images(), rows.options()));
    }
  }

 private:
  void choose_rows(const CameraArguments& args, const ControllerUse& use) {
    const auto as_vector = [&](const IndexArgument& index) {
      return index.tensor.has_value() ? index.tensor->reshape(-1).to(rows.options())
                                      : at::full({1}, index.number.expect_int(), rows.options());
    };
    const at::Tensor frames = as_vector(args.frame);
    const at::Tensor has_no_camera = as_vector(args.camera).eq(-1);
    at::where_out(rows,
                  use.is_for_novel_views ? has_no_camera.logical_or(frames.ne(-1)) : has_no_camera,
                  at::where(frames.lt(0), frames, frames.add(rows.size(0))),
                  at::arange(rows.size(0), rows.options()));
  }
};

}  // namespace onepass::ops
