// isp.apply and isp.invert: checks, dispatch and autograd.
#include <array>
#include <tuple>
#include <vector>

#include "onepass/isp/apply.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/isp_arguments.h"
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

struct Arguments {
  Direction direction;
  const char* op;
  const Tensor &rgb, &exposure, &vignetting, &color, &crf;
  const OptionalTensor& pixel_coords;
  IndexArgument camera, frame;
  c10::SymIntArrayRef resolution;  // empty for the image's own
  bool neutral_frame;

  Arguments(Direction direction, const Tensor& rgb, const Tensor& exposure,
            const Tensor& vignetting, const Tensor& color, const Tensor& crf,
            const OptionalTensor& pixel_coords, const OptionalTensor& camera_indices,
            const OptionalTensor& frame_indices, const SymInt& camera_idx, const SymInt& frame_idx,
            c10::SymIntArrayRef resolution, bool neutral_frame)
      : direction(direction),
        op(name_of(direction)),
        rgb(rgb),
        exposure(exposure),
        vignetting(vignetting),
        color(color),
        crf(crf),
        pixel_coords(pixel_coords),
        camera{op, camera_indices, camera_idx, "camera_idx", "cameras"},
        frame{op, frame_indices, frame_idx, "frame_idx", "frames"},
        resolution(resolution),
        neutral_frame(neutral_frame) {}
};

void check_positions(const Arguments& args) {
  const Tensor& rgb = args.rgb;
  const c10::SymIntArrayRef resolution = args.resolution;
  TORCH_CHECK_VALUE(
      resolution.empty() || (resolution.size() == 2 && resolution[0] > 0 && resolution[1] > 0),
      "onepass.", args.op, ": resolution is ", resolution, ", expected a positive (width, height)");
  if (rgb.dim() == 2) {
    const bool has_camera = args.camera.tensor.has_value() || args.camera.number != -1;
    TORCH_CHECK_VALUE(!has_camera || (args.pixel_coords.has_value() && !resolution.empty()),
                      "onepass.", args.op, ": rgb holds rays, of shape ", rgb.sym_sizes(),
                      ", so vignetting needs both pixel_coords and resolution");
  } else if (!args.pixel_coords.has_value() && !resolution.empty()) {
    TORCH_CHECK_VALUE(resolution.equals({rgb.sym_size(-2), rgb.sym_size(-3)}), "onepass.", args.op,
                      ": resolution is ", resolution, ", expected rgb's own (width, height), [",
                      rgb.sym_size(-2), ", ", rgb.sym_size(-3), "]; a crop needs pixel_coords too");
  }
  if (args.pixel_coords.has_value()) {
    const Tensor& coords = *args.pixel_coords;
    c10::SymDimVector wanted(rgb.sym_sizes().begin(), rgb.sym_sizes().end());
    wanted.back() = 2;
    const c10::SymIntArrayRef whole = wanted;
    const c10::SymIntArrayRef given = coords.sym_sizes();
    const bool is_shared_by_batch = rgb.dim() == 4 &&
                                    (coords.dim() == 3 || (coords.dim() == 4 && given[0] == 1)) &&
                                    given.slice(coords.dim() - 3).equals(whole.slice(1));
    Argument(args.op, "pixel_coords", coords)
        .has_dtype({at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kLong, at::kInt},
                   "real numbers")
        .is_on(rgb.device(), "rgb")
        .has_shape(is_shared_by_batch || given.equals(whole), whole, ": an (x, y) for each pixel");
  }
}

void check(const Arguments& args) {
  const Tensor& rgb = args.rgb;
  Argument(args.op, "rgb", rgb)
      .is_float()
      .has_shape(rgb.dim() >= 2 && rgb.dim() <= 4 && rgb.sym_size(-1) >= 3,
                 "[H, W, C], [B, H, W, C] or [N, C], with C = 3 or more channels last");
  check_tables(args.op, {args.exposure, args.vignetting, args.color, args.crf}, rgb, "rgb");
  args.camera.check(rgb);
  args.frame.check(rgb);
  check_positions(args);
}

isp::ApplyInputs read_inputs(Call& call, const Arguments& args) {
  isp::ApplyInputs inputs;
  inputs.rgb = call.read_strided<4>(args.rgb);
  if (args.pixel_coords.has_value()) {
    inputs.pixel_coords = call.read_strided<4>(as_float32(*args.pixel_coords));
  }
  const bool is_own_size = args.resolution.empty();
  inputs.sensor_width = is_own_size ? inputs.rgb.sizes[2] : args.resolution[0].expect_int();
  inputs.sensor_height = is_own_size ? inputs.rgb.sizes[1] : args.resolution[1].expect_int();
  inputs.tables = {call.read_floats(args.exposure), call.read_floats(args.vignetting),
                   call.read_floats(args.color), call.read_floats(args.crf)};
  inputs.camera = args.camera.read(call, args.crf.size(0), args.rgb);
  inputs.frame = args.frame.read(call, args.exposure.size(0), args.rgb);
  inputs.has_neutral_frame = args.neutral_frame;
  return inputs;
}

template <Direction kDirection>
Tensor forward_kernel(const Tensor& rgb, const Tensor& exposure, const Tensor& vignetting,
                      const Tensor& color, const Tensor& crf, const OptionalTensor& pixel_coords,
                      const OptionalTensor& camera_indices, const OptionalTensor& frame_indices,
                      SymInt camera_idx, SymInt frame_idx, c10::SymIntArrayRef resolution,
                      bool neutral_frame) {
  const Arguments args(kDirection, rgb, exposure, vignetting, color, crf, pixel_coords,
                       camera_indices, frame_indices, camera_idx, frame_idx, resolution,
                       neutral_frame);
  check(args);
  Call call(rgb.device());
  const Result out = call.result(rgb.sym_sizes(), rgb.scalar_type());
  if (call.has_data()) {
    const isp::ApplyInputs inputs = read_inputs(call, args);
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
  const Arguments args(kDirection, rgb, exposure, vignetting, color, crf, pixel_coords,
                       camera_indices, frame_indices, camera_idx, frame_idx, resolution,
                       neutral_frame);
  check(args);
  Argument(args.op, "grad_out", grad_out)
      .has_dtype({rgb.scalar_type()}, "that of rgb")
      .is_on(rgb.device(), "rgb")
      .has_shape(grad_out.sym_sizes().equals(rgb.sym_sizes()), rgb.sym_sizes());
  Call call(rgb.device());
  const auto gradient = [&](const Tensor& input, bool is_wanted, at::ScalarType dtype) {
    return is_wanted ? call.result(input.sym_sizes(), dtype) : call.result({0}, dtype);
  };
  const Result grad_rgb = gradient(rgb, wanted[0], rgb.scalar_type());
  const std::array<Result, 4> tables{
      gradient(exposure, wanted[1], at::kFloat), gradient(vignetting, wanted[1], at::kFloat),
      gradient(color, wanted[1], at::kFloat), gradient(crf, wanted[1], at::kFloat)};
  if (call.has_data() && rgb.numel() == 0) {
    for (const Result& table : tables) {
      table.tensor().zero_();
    }
  } else if (call.has_data()) {
    const isp::ApplyInputs inputs = read_inputs(call, args);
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

#define ONEPASS_APPLY_INPUTS                                                                 \
  "Tensor rgb, Tensor exposure, Tensor vignetting, Tensor color, Tensor crf, "               \
  "Tensor? pixel_coords, Tensor? camera_indices, Tensor? frame_indices, SymInt camera_idx, " \
  "SymInt frame_idx, SymInt[] resolution, bool neutral_frame=False"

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
                        const Arguments& args) {
    const bool inverts = args.direction == Direction::kInvert;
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
    variable_list grads(6);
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
  const Arguments args(kDirection, rgb, exposure, vignetting, color, crf, pixel_coords,
                       camera_indices, frame_indices, camera_idx, frame_idx, resolution,
                       neutral_frame);
  return CameraModel::apply(rgb, exposure, vignetting, color, crf, args);
}

template <Direction kDirection>
Tensor call(const Tensor& rgb, const CameraTables& tables, const ApplyOptions& options) {
  const auto [camera_idx, camera_indices] = number_or_tensor(options.camera_idx, int64_t{-1});
  const auto [frame_idx, frame_indices] = number_or_tensor(options.frame_idx, int64_t{-1});
  c10::SymDimVector resolution;
  if (options.resolution.has_value()) {
    resolution.assign(options.resolution->begin(), options.resolution->end());
  }
  return kForward<kDirection>(rgb, tables.exposure, tables.vignetting, tables.color, tables.crf,
                              options.pixel_coords, camera_indices, frame_indices, camera_idx,
                              frame_idx, resolution, false);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward<Direction::kApply>.define(library, autograd_kernel<Direction::kApply>);
  kForward<Direction::kInvert>.define(library, autograd_kernel<Direction::kInvert>);
  kBackward<Direction::kApply>.define_without_gradient(library);
  kBackward<Direction::kInvert>.define_without_gradient(library);
}

Tensor isp_apply(const Tensor& rgb, const Tensor& exposure, const Tensor& vignetting,
                 const Tensor& color, const Tensor& crf, const ApplyOptions& options) {
  return call<Direction::kApply>(rgb, {exposure, vignetting, color, crf}, options);
}

Tensor isp_invert(const Tensor& rgb, const Tensor& exposure, const Tensor& vignetting,
                  const Tensor& color, const Tensor& crf, const ApplyOptions& options) {
  return call<Direction::kInvert>(rgb, {exposure, vignetting, color, crf}, options);
}

}  // namespace onepass::ops
