// What the controllers put in the place of the frames' tables: a row for each image. An index
// tensor may leave some images their frames' values, so then those rows follow, and
// `predicted_rows` chooses.
#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/where.h>

#include "onepass/isp/apply.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/fields.h"
#include "onepass/torch/isp/arguments.h"
#include "onepass/torch/isp/controller.h"
#include "onepass/torch/ownership.h"

namespace onepass::ops {

// How one call uses the controllers.
struct ControllerUse {
  at::TensorList parameters;
  const OptionalTensor& mask;
  // Whether only images with no frame are predicted, and only by controllers that have trained.
  bool is_for_novel_views;

  [[nodiscard]] bool may_keep_frames(const CameraArguments& args) const {
    return args.camera_indices.has_value() ||
           (is_for_novel_views && (args.frame_indices.has_value() || args.frame_idx != -1));
  }

  [[nodiscard]] Controllers controllers(const CameraArguments& args) const {
    return {parameters, args.camera_indices, 0, is_for_novel_views};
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
  ONEPASS_FIELDS((Tensor, predicted_exposure), (Tensor, predicted_color), (Tensor, predicted_rows),
                 (Tensor, activations));

  // Empty, since inductor's C++ wrappers cannot take an undefined result.
  static PredictedFrames none(const Call& call) {
    const auto empty = [&] { return call.result({0}, at::kFloat).tensor(); };
    return {empty(), empty(), empty(), empty()};
  }

  static PredictedFrames of(const Call& call, const CameraArguments& args,
                            const OptionalTensor& prior, const ControllerUse& use) {
    const auto [own, activations] =
        run_controller({use.view_of(call, args.rgb), prior, use.controllers(args)});
    const bool has_rows = use.may_keep_frames(args);
    const SymInt images = count_images(args.rgb);
    const Tensor rows = call.result_if(has_rows, {images}, at::kLong).tensor();
    if (!has_rows) {
      return {own.exposure, own.color, rows, activations};
    }
    const SymInt length = images + args.tables.exposure.sym_size(0);
    PredictedFrames all{call.result({length}, at::kFloat).tensor(),
                        call.result({length, isp::kColorValues}, at::kFloat).tensor(), rows,
                        activations};
    if (call.has_data()) {
      at::cat_out(all.predicted_exposure, {own.exposure, as_float32(args.tables.exposure)});
      at::cat_out(all.predicted_color, {own.color, as_float32(args.tables.color)});
      choose_rows(args, use, all.predicted_rows);
    }
    return all;
  }

  void check(const char* op, const CameraArguments& args, const ControllerUse& use) const {
    const SymInt images = count_images(args.rgb);
    const bool has_rows = use.may_keep_frames(args);
    const SymInt length = has_rows ? images + args.tables.exposure.sym_size(0) : images;
    const at::Device device = args.rgb.device();
    check_saved(op, "predicted_exposure", predicted_exposure, {length}, device);
    check_saved(op, "predicted_color", predicted_color, {length, isp::kColorValues}, device);
    Argument(op, "predicted_rows", predicted_rows)
        .has_dtype({at::kLong}, "int64")
        .is_on(device, "rgb")
        .has_shape(!has_rows || predicted_rows.sym_numel() == images, images);
  }

  void replace_frames(Call& call, const CameraArguments& args, const ControllerUse& use,
                      isp::ApplyInputs& inputs) const {
    inputs.tables.exposure = call.read_floats(predicted_exposure);
    inputs.tables.color = call.read_floats(predicted_color);
    inputs.frame = {predicted_exposure.size(0), 0};
    if (use.may_keep_frames(args)) {
      inputs.frame.per_image = call.read_indices(predicted_rows);
    } else if (inputs.images() > 1) {
      inputs.frame.per_image =
          call.read_indices(at::arange(inputs.images(), predicted_rows.options()));
    }
  }

 private:
  static void choose_rows(const CameraArguments& args, const ControllerUse& use, Tensor& rows) {
    const auto as_vector = [&](const OptionalTensor& indices, const SymInt& index) {
      return indices.has_value() ? indices->reshape(-1).to(rows.options())
                                 : at::full({1}, index.expect_int(), rows.options());
    };
    const Tensor frames = as_vector(args.frame_indices, args.frame_idx);
    const Tensor has_no_camera = as_vector(args.camera_indices, args.camera_idx).eq(-1);
    at::where_out(rows,
                  use.is_for_novel_views ? has_no_camera.logical_or(frames.ne(-1)) : has_no_camera,
                  at::where(frames.lt(0), frames, frames.add(rows.size(0))),
                  at::arange(rows.size(0), rows.options()));
  }
};

}  // namespace onepass::ops
