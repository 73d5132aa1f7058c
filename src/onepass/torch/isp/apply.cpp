// isp.apply and isp.invert: checks, dispatch and autograd.
#include "onepass/isp/apply.h"

#include <array>
#include <tuple>
#include <vector>

#include "onepass/torch/checks.h"
#include "onepass/torch/isp/arguments.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {

using at::Tensor;
using c10::SymInt;

enum class Direction : uint8_t { kApply, kInvert };

constexpr const char* name_of(Direction direction) {
  return direction == Direction::kApply ? "isp.apply" : "isp.invert";
}

template <Direction kDirection>
Tensor forward_kernel(const Tensor& rgb, const Tensor& exposure, const Tensor& vignetting,
                      const Tensor& color, const Tensor& crf, const OptionalTensor& pixel_coords,
                      const OptionalTensor& camera_indices, const OptionalTensor& frame_indices,
                      SymInt camera_idx, SymInt frame_idx, c10::SymIntArrayRef resolution,
                      bool neutral_frame) {
  const CameraArguments args(name_of(kDirection), rgb, exposure, vignetting, color, crf,
                             pixel_coords, camera_indices, frame_indices, camera_idx, frame_idx,
                             resolution, neutral_frame);
  args.check();
  Call call(rgb.device());
  const Result out = call.result(rgb.sym_sizes(), rgb.scalar_type());
  if (call.has_data()) {
    const isp::ApplyInputs inputs = args.read(call);
    if (rgb.numel() > 0) {
      call.run([&](const auto& context) {
        kDirection == Direction::kApply ? isp::apply_forward(context, inputs, out.data())
                                        : isp::invert_forward(context, inputs, out.data());
      });
    }
  }
  return out.tensor();
}

// A gradient that `wanted` (the image, the tables) leaves out comes back empty.
template <Direction kDirection>
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> backward_kernel(
    const Tensor& grad_out, std::array<bool, 2> wanted, const Tensor& rgb, const Tensor& exposure,
    const Tensor& vignetting, const Tensor& color, const Tensor& crf,
    const OptionalTensor& pixel_coords, const OptionalTensor& camera_indices,
    const OptionalTensor& frame_indices, SymInt camera_idx, SymInt frame_idx,
    c10::SymIntArrayRef resolution, bool neutral_frame) {
  const CameraArguments args(name_of(kDirection), rgb, exposure, vignetting, color, crf,
                             pixel_coords, camera_indices, frame_indices, camera_idx, frame_idx,
                             resolution, neutral_frame);
  args.check();
  Argument(args.op, "grad_out", grad_out)
      .has_dtype({rgb.scalar_type()}, "that of rgb")
      .is_on(rgb.device(), "rgb")
      .has_shape(grad_out.sym_sizes().equals(rgb.sym_sizes()), rgb.sym_sizes());
  Call call(rgb.device());
  const auto like = [&](const Tensor& table) {
    return call.result_if(wanted[1], table.sym_sizes(), at::kFloat);
  };
  const Result grad_rgb = call.result_if(wanted[0], rgb.sym_sizes(), rgb.scalar_type());
  const std::array<Result, 4> tables{like(exposure), like(vignetting), like(color), like(crf)};
  if (call.has_data()) {
    const isp::ApplyInputs inputs = args.read(call);
    const isp::ImageView upstream = call.read_strided<4>(grad_out);
    const isp::ApplyGradients gradients{grad_rgb.data(),
                                        {tables[0].data<float>(), tables[1].data<float>(),
                                         tables[2].data<float>(), tables[3].data<float>()}};
    call.run([&](const auto& context) {
      kDirection == Direction::kApply ? isp::apply_backward(context, inputs, upstream, gradients)
                                      : isp::invert_backward(context, inputs, upstream, gradients);
    });
  }
  return {grad_rgb.tensor(), tables[0].tensor(), tables[1].tensor(), tables[2].tensor(),
          tables[3].tensor()};
}

#define ONEPASS_APPLY_INPUTS ONEPASS_CAMERA_INPUTS ", bool neutral_frame=False"

// NOLINTBEGIN(modernize-avoid-c-style-cast): it takes the template's argument for one
template <Direction kDirection>
constexpr Operator<forward_kernel<kDirection>> kForward(kDirection == Direction::kApply
                                                            ? "isp_apply"
                                                            : "isp_invert",
                                                        "(" ONEPASS_APPLY_INPUTS ") -> Tensor");
template <Direction kDirection>
constexpr Operator<backward_kernel<kDirection>> kBackward(
    kDirection == Direction::kApply ? "isp_apply_backward" : "isp_invert_backward",
    "(Tensor grad_out, bool[2] wanted, " ONEPASS_APPLY_INPUTS
    ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
// NOLINTEND(modernize-avoid-c-style-cast)

// A small step is bound by the host, where every input and saved value of a node costs time. So the
// node's inputs are only the five tensors that have gradients, and its numbers are saved as one.
struct CameraModel : torch::autograd::Function<CameraModel> {
  enum Number : uint8_t { kInverts, kNeutralFrame, kCamera, kFrame, kResolution };

  static Tensor forward(AutogradContext* ctx, const Tensor& rgb, const Tensor& exposure,
                        const Tensor& vignetting, const Tensor& color, const Tensor& crf,
                        const CameraArguments& args, bool inverts) {
    ctx->save_for_backward(
        {rgb, exposure, vignetting, color, crf, args.pixel_coords.value_or(Tensor()),
         args.camera.tensor.value_or(Tensor()), args.frame.tensor.value_or(Tensor())});
    c10::SmallVector<SymInt, kResolution + 2> numbers{inverts ? 1 : 0, args.neutral_frame ? 1 : 0,
                                                      args.camera.number, args.frame.number};
    numbers.append(args.resolution.begin(), args.resolution.end());
    ctx->saved_data["numbers"] = c10::SymIntArrayRef(numbers);
    const auto run = [&](const auto& op) {
      return op.below_autograd(rgb, exposure, vignetting, color, crf, args.pixel_coords,
                               args.camera.tensor, args.frame.tensor, args.camera.number,
                               args.frame.number, args.resolution, args.neutral_frame);
    };
    return inverts ? run(kForward<Direction::kInvert>) : run(kForward<Direction::kApply>);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& upstream) {
    const variable_list saved = ctx->get_saved_variables();
    const std::vector<SymInt> numbers = ctx->saved_data["numbers"].toSymIntVector();
    const std::array wanted{ctx->needs_input_grad(0), ctx->needs_input_grad({{1, 5}})};
    const auto run = [&](const auto& op) {
      return op.from_backward(upstream[0], wanted, saved[0], saved[1], saved[2], saved[3], saved[4],
                              if_defined(saved[5]), if_defined(saved[6]), if_defined(saved[7]),
                              numbers[kCamera], numbers[kFrame],
                              c10::SymIntArrayRef(numbers).slice(kResolution),
                              numbers[kNeutralFrame] == 1);
    };
    variable_list grads(7);
    std::tie(grads[0], grads[1], grads[2], grads[3], grads[4]) =
        numbers[kInverts] == 1 ? run(kBackward<Direction::kInvert>)
                               : run(kBackward<Direction::kApply>);
    for (size_t input = 0; input < 5; ++input) {
      if (!ctx->needs_input_grad(input)) {
        grads[input].reset();
      }
    }
    return grads;
  }
};

template <Direction kDirection>
Tensor autograd_kernel(const Tensor& rgb, const Tensor& exposure, const Tensor& vignetting,
                       const Tensor& color, const Tensor& crf, const OptionalTensor& pixel_coords,
                       const OptionalTensor& camera_indices, const OptionalTensor& frame_indices,
                       SymInt camera_idx, SymInt frame_idx, c10::SymIntArrayRef resolution,
                       bool neutral_frame) {
  if (pixel_coords.has_value()) {
    Argument(name_of(kDirection), "pixel_coords", *pixel_coords).needs_no_gradient();
  }
  const CameraArguments args(name_of(kDirection), rgb, exposure, vignetting, color, crf,
                             pixel_coords, camera_indices, frame_indices, camera_idx, frame_idx,
                             resolution, neutral_frame);
  return CameraModel::apply(rgb, exposure, vignetting, color, crf, args,
                            kDirection == Direction::kInvert);
}

template <Direction kDirection>
Tensor call(const Tensor& rgb, const CameraTables& tables, const CameraOptions& options) {
  const Placement where(options);
  return kForward<kDirection>(rgb, tables.exposure, tables.vignetting, tables.color, tables.crf,
                              options.pixel_coords, where.camera_indices, where.frame_indices,
                              where.camera_idx, where.frame_idx, where.resolution, false);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward<Direction::kApply>.define(library, autograd_kernel<Direction::kApply>);
  kForward<Direction::kInvert>.define(library, autograd_kernel<Direction::kInvert>);
  kBackward<Direction::kApply>.define_without_gradient(library);
  kBackward<Direction::kInvert>.define_without_gradient(library);
}

Tensor isp_apply(const Tensor& rgb, const Tensor& exposure, const Tensor& vignetting,
                 const Tensor& color, const Tensor& crf, const CameraOptions& options) {
  return call<Direction::kApply>(rgb, {exposure, vignetting, color, crf}, options);
}

Tensor isp_invert(const Tensor& rgb, const Tensor& exposure, const Tensor& vignetting,
                  const Tensor& color, const Tensor& crf, const CameraOptions& options) {
  return call<Direction::kInvert>(rgb, {exposure, vignetting, color, crf}, options);
}

}  // namespace onepass::ops
