// What the controllers put in the place of the frames' tables: a row for each image. An index
// tensor may give an image no camera, so then the frames' own rows follow, and `rows` chooses.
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

struct PredictedFrames {
  at::Tensor exposure, color, rows, activations;

  static PredictedFrames none(const Call& call) {
    const auto empty = [&] { return call.result({0}, at::kFloat).tensor(); };
    return {empty(), empty(), empty(), empty()};
  }

  static PredictedFrames of(const Call& call, const CameraArguments& args,
                            const OptionalTensor& prior, at::TensorList controllers) {
    const OptionalTensor& cameras = args.camera.tensor;
    auto [exposure, color, activations] = run_controller(args.rgb, prior, controllers, cameras);
    const c10::SymInt images = count_images(args.rgb);
    const at::Tensor rows = call.result_if(cameras.has_value(), {images}, at::kLong).tensor();
    if (!cameras.has_value()) {
      return {exposure, color, rows, activations};
    }
    const c10::SymInt length = images + args.exposure.sym_size(0);
    PredictedFrames all{call.result({length}, at::kFloat).tensor(),
                        call.result({length, isp::kColorValues}, at::kFloat).tensor(), rows,
                        activations};
    if (call.has_data()) {
      at::cat_out(all.exposure, {exposure, as_float32(args.exposure)});
      at::cat_out(all.color, {color, as_float32(args.color)});
      all.choose_rows(args);
    }
    return all;
  }

  void check(const CameraArguments& args) const {
    const c10::SymInt images = count_images(args.rgb);
    const bool has_rows = args.camera.tensor.has_value();
    const c10::SymInt length = has_rows ? images + args.exposure.sym_size(0) : images;
    check_saved(args.op, "predicted_exposure", exposure, {length}, args.rgb.device());
    check_saved(args.op, "predicted_color", color, {length, isp::kColorValues}, args.rgb.device());
    Argument(args.op, "predicted_rows", rows)
        .has_dtype({at::kLong}, "int64")
        .is_on(args.rgb.device(), "rgb")
        .has_shape(!has_rows || rows.sym_numel() == images, images);
  }

  void replace_frames(Call& call, const CameraArguments& args, isp::ApplyInputs& inputs) const {
    inputs.tables.exposure = call.read_floats(exposure);
    inputs.tables.color = call.read_floats(color);
    inputs.frame = {exposure.size(0), 0};
    if (args.camera.tensor.has_value()) {
      inputs.frame.per_image = call.read_indices(rows);
    } else if (inputs.images() > 1) {
      inputs.frame.per_image = call.read_indices(at::arange(inputs.images(), rows.options()));
    }
  }

 private:
  void choose_rows(const CameraArguments& args) {
    const auto as_vector = [&](const IndexArgument& index) {
      return index.tensor.has_value() ? index.tensor->reshape(-1).to(rows.options())
                                      : at::full({1}, index.number.expect_int(), rows.options());
    };
    const at::Tensor frames = as_vector(args.frame);
    at::where_out(rows, as_vector(args.camera).eq(-1),
                  at::where(frames.lt(0), frames, frames.add(rows.size(0))),
                  at::arange(rows.size(0), rows.options()));
  }
};

}  // namespace onepass::ops
