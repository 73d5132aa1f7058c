// isp.apply: checks, dispatch and autograd.
#include <array>
#include <tuple>

#include "onepass/isp/apply.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {

using at::Tensor;
using c10::SymInt;

constexpr const char* kName = "isp.apply";

// The tensor, where there is one, replaces the number.
struct IndexArgument {
  const OptionalTensor& tensor;
  const SymInt& number;
  const char* name;
  const char* counted;
};

struct Arguments {
  const Tensor &rgb, &exposure, &vignetting, &color, &crf;
  const OptionalTensor& pixel_coords;
  IndexArgument camera, frame;
  c10::SymIntArrayRef resolution;  // empty for the image's own

  Arguments(const Tensor& rgb, const Tensor& exposure, const Tensor& vignetting,
            const Tensor& color, const Tensor& crf, const OptionalTensor& pixel_coords,
            const OptionalTensor& camera_indices, const OptionalTensor& frame_indices,
            const SymInt& camera_idx, const SymInt& frame_idx, c10::SymIntArrayRef resolution)
      : rgb(rgb),
        exposure(exposure),
        vignetting(vignetting),
        color(color),
        crf(crf),
        pixel_coords(pixel_coords),
        camera{camera_indices, camera_idx, "camera_idx", "cameras"},
        frame{frame_indices, frame_idx, "frame_idx", "frames"},
        resolution(resolution) {}
};

void check_tables(const Arguments& args) {
  const auto table = [&](const char* name, const Tensor& tensor) {
    return Argument(kName, name, tensor).is_float().is_on(args.rgb.device(), "rgb");
  };
  table("exposure", args.exposure).has_shape(args.exposure.dim() == 1, "[frames]");
  const SymInt frames = args.exposure.sym_size(0);
  table("color", args.color)
      .has_shape(args.color.sym_sizes().equals({frames, isp::kColorValues}), "[", frames,
                 ", 8], a row for each exposure");
  table("vignetting", args.vignetting)
      .has_shape(args.vignetting.dim() == 3 &&
                     args.vignetting.sym_sizes().slice(1).equals({3, isp::kVignettingValues}),
                 "[cameras, 3, 5]");
  const SymInt cameras = args.vignetting.sym_size(0);
  table("crf", args.crf)
      .has_shape(args.crf.sym_sizes().equals({cameras, 3, isp::kCrfValues}), "[", cameras,
                 ", 3, 4], a row for each camera of vignetting");
}

void check_index(const IndexArgument& index, const Tensor& rgb) {
  if (!index.tensor.has_value()) {
    return;
  }
  const Tensor& tensor = *index.tensor;
  const SymInt images = rgb.dim() == 4 ? rgb.sym_size(0) : 1;
  const Argument argument(kName, index.name, tensor);
  argument.is_integer().has_shape(
      tensor.sym_numel() == 1 || tensor.sym_sizes().equals({images}), "one index",
      rgb.dim() == 4 ? c10::str(", or [", images, "]: one for each image") : "");
  if (!tensor.is_cpu() || tensor.sym_numel() != 1) {
    argument.is_on(rgb.device(), "rgb");
  }
}

void check_positions(const Arguments& args) {
  const Tensor& rgb = args.rgb;
  const c10::SymIntArrayRef resolution = args.resolution;
  TORCH_CHECK_VALUE(
      resolution.empty() || (resolution.size() == 2 && resolution[0] > 0 && resolution[1] > 0),
      "onepass.isp.apply: resolution is ", resolution, ", expected a positive (width, height)");
  if (rgb.dim() == 2) {
    const bool has_camera = args.camera.tensor.has_value() || args.camera.number != -1;
    TORCH_CHECK_VALUE(!has_camera || (args.pixel_coords.has_value() && !resolution.empty()),
                      "onepass.isp.apply: rgb holds rays, of shape ", rgb.sym_sizes(),
                      ", so vignetting needs both pixel_coords and resolution");
  } else if (!args.pixel_coords.has_value() && !resolution.empty()) {
    TORCH_CHECK_VALUE(resolution.equals({rgb.sym_size(-2), rgb.sym_size(-3)}),
                      "onepass.isp.apply: resolution is ", resolution,
                      ", expected rgb's own (width, height), [", rgb.sym_size(-2), ", ",
                      rgb.sym_size(-3), "]; a crop needs pixel_coords too");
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
    Argument(kName, "pixel_coords", coords)
        .has_dtype({at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kLong, at::kInt},
                   "real numbers")
        .is_on(rgb.device(), "rgb")
        .has_shape(is_shared_by_batch || given.equals(whole), whole, ": an (x, y) for each pixel");
  }
}

void check(const Arguments& args) {
  const Tensor& rgb = args.rgb;
  Argument(kName, "rgb", rgb)
      .is_float()
      .has_shape(rgb.dim() >= 2 && rgb.dim() <= 4 && rgb.sym_size(-1) >= 3,
                 "[H, W, C], [B, H, W, C] or [N, C], with C = 3 or more channels last");
  check_tables(args);
  check_index(args.camera, rgb);
  check_index(args.frame, rgb);
  check_positions(args);
}

// Indices on the host are checked here; those on a GPU are never read back.
isp::RowChoice read_choice(Call& call, const IndexArgument& index, int64_t rows,
                           const Tensor& rgb) {
  const auto checked = [&](int64_t row) {
    TORCH_CHECK_INDEX(row >= -1 && row < rows, "onepass.isp.apply: ", index.name, " is ", row,
                      ", but there are ", rows, " ", index.counted,
                      "; expected an index below that, or None or -1 to skip");
    return row;
  };
  if (!index.tensor.has_value()) {
    return {rows, checked(index.number.expect_int())};
  }
  const Tensor& tensor = *index.tensor;
  const IndexView indices = call.read_indices(tensor);
  for (int64_t image = 0; tensor.is_cpu() && image < tensor.numel(); ++image) {
    checked(indices[image]);
  }
  return tensor.device() == rgb.device() ? isp::RowChoice{.rows = rows, .per_image = indices}
                                         : isp::RowChoice{rows, indices[0]};
}

isp::ApplyInputs read_inputs(Call& call, const Arguments& args) {
  isp::ApplyInputs inputs;
  inputs.rgb = call.read_strided<4>(args.rgb);
  if (args.pixel_coords.has_value()) {
    inputs.pixel_coords = call.read_strided<4>(args.pixel_coords->to(at::kFloat));
  }
  const bool is_own_size = args.resolution.empty();
  inputs.sensor_width = is_own_size ? inputs.rgb.sizes[2] : args.resolution[0].expect_int();
  inputs.sensor_height = is_own_size ? inputs.rgb.sizes[1] : args.resolution[1].expect_int();
  inputs.tables = {call.read_floats(args.exposure), call.read_floats(args.vignetting),
                   call.read_floats(args.color), call.read_floats(args.crf)};
  inputs.camera = read_choice(call, args.camera, args.crf.size(0), args.rgb);
  inputs.frame = read_choice(call, args.frame, args.exposure.size(0), args.rgb);
  return inputs;
}

Tensor forward_kernel(const Tensor& rgb, const Tensor& exposure, const Tensor& vignetting,
                      const Tensor& color, const Tensor& crf, const OptionalTensor& pixel_coords,
                      const OptionalTensor& camera_indices, const OptionalTensor& frame_indices,
                      SymInt camera_idx, SymInt frame_idx, c10::SymIntArrayRef resolution) {
  const Arguments args(rgb, exposure, vignetting, color, crf, pixel_coords, camera_indices,
                       frame_indices, camera_idx, frame_idx, resolution);
  check(args);
  Call call(rgb.device());
  const Result out = call.result(rgb.sym_sizes(), rgb.scalar_type());
  if (call.has_data()) {
    const isp::ApplyInputs inputs = read_inputs(call, args);
    if (rgb.numel() > 0) {
      call.run([&](const auto& context) { isp::apply_forward(context, inputs, out.data()); });
    }
  }
  return out.tensor();
}

// A gradient that `wanted` (the image, the tables) leaves out comes back empty.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> backward_kernel(
    const Tensor& grad_out, std::array<bool, 2> wanted, const Tensor& rgb, const Tensor& exposure,
    const Tensor& vignetting, const Tensor& color, const Tensor& crf,
    const OptionalTensor& pixel_coords, const OptionalTensor& camera_indices,
    const OptionalTensor& frame_indices, SymInt camera_idx, SymInt frame_idx,
    c10::SymIntArrayRef resolution) {
  const Arguments args(rgb, exposure, vignetting, color, crf, pixel_coords, camera_indices,
                       frame_indices, camera_idx, frame_idx, resolution);
  check(args);
  Argument(kName, "grad_out", grad_out)
      .has_dtype({rgb.scalar_type()}, "that of rgb")
      .is_on(rgb.device(), "rgb")
      .has_shape(grad_out.sym_sizes().equals(rgb.sym_sizes()), rgb.sym_sizes());
  Call call(rgb.device());
  const auto gradient = [&](const Tensor& input, bool is_wanted, at::ScalarType dtype) {
    return is_wanted ? call.result(input.sym_sizes(), dtype) : call.result({0}, dtype);
  };
  const Result grad_rgb = gradient(rgb, wanted[0], rgb.scalar_type());
  const std::array tables{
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
    call.run(
        [&](const auto& context) { isp::apply_backward(context, inputs, upstream, gradients); });
  }
  return {grad_rgb.tensor(), tables[0].tensor(), tables[1].tensor(), tables[2].tensor(),
          tables[3].tensor()};
}

#define ONEPASS_APPLY_INPUTS                                                                 \
  "Tensor rgb, Tensor exposure, Tensor vignetting, Tensor color, Tensor crf, "               \
  "Tensor? pixel_coords, Tensor? camera_indices, Tensor? frame_indices, SymInt camera_idx, " \
  "SymInt frame_idx, SymInt[] resolution"

constexpr Operator<forward_kernel> kForward("isp_apply", "(" ONEPASS_APPLY_INPUTS ") -> Tensor");
constexpr Operator<backward_kernel> kBackward(
    "isp_apply_backward", "(Tensor grad_out, bool[2] wanted, " ONEPASS_APPLY_INPUTS
                          ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)");

struct IspApply : torch::autograd::Function<IspApply> {
  static constexpr size_t kInputs = 11;

  static Tensor forward(AutogradContext* ctx, const Tensor& rgb, const Tensor& exposure,
                        const Tensor& vignetting, const Tensor& color, const Tensor& crf,
                        const OptionalTensor& pixel_coords, const OptionalTensor& camera_indices,
                        const OptionalTensor& frame_indices, const SymInt& camera_idx,
                        const SymInt& frame_idx, c10::SymIntArrayRef resolution) {
    ctx->save_for_backward({rgb, exposure, vignetting, color, crf, pixel_coords.value_or(Tensor()),
                            camera_indices.value_or(Tensor()), frame_indices.value_or(Tensor())});
    ctx->saved_data["camera"] = camera_idx;
    ctx->saved_data["frame"] = frame_idx;
    ctx->saved_data["resolution"] = resolution;
    return kForward.below_autograd(rgb, exposure, vignetting, color, crf, pixel_coords,
                                   camera_indices, frame_indices, camera_idx, frame_idx,
                                   resolution);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& upstream) {
    const variable_list saved = ctx->get_saved_variables();
    const std::array wanted{ctx->needs_input_grad(0), ctx->needs_input_grad({{1, 5}})};
    variable_list grads(kInputs);
    std::tie(grads[0], grads[1], grads[2], grads[3], grads[4]) = kBackward.from_backward(
        upstream[0], wanted, saved[0], saved[1], saved[2], saved[3], saved[4], if_defined(saved[5]),
        if_defined(saved[6]), if_defined(saved[7]), ctx->saved_data["camera"].toSymInt(),
        ctx->saved_data["frame"].toSymInt(), ctx->saved_data["resolution"].toSymIntVector());
    for (size_t input = 0; input < 5; ++input) {
      if (!ctx->needs_input_grad(input)) {
        grads[input].reset();
      }
    }
    return grads;
  }
};

Tensor autograd_kernel(const Tensor& rgb, const Tensor& exposure, const Tensor& vignetting,
                       const Tensor& color, const Tensor& crf, const OptionalTensor& pixel_coords,
                       const OptionalTensor& camera_indices, const OptionalTensor& frame_indices,
                       SymInt camera_idx, SymInt frame_idx, c10::SymIntArrayRef resolution) {
  if (pixel_coords.has_value()) {
    Argument(kName, "pixel_coords", *pixel_coords).needs_no_gradient();
  }
  return IspApply::apply(rgb, exposure, vignetting, color, crf, pixel_coords, camera_indices,
                         frame_indices, camera_idx, frame_idx, resolution);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define(library, autograd_kernel);
  kBackward.define_without_gradient(library);
}

Tensor isp_apply(const Tensor& rgb, const Tensor& exposure, const Tensor& vignetting,
                 const Tensor& color, const Tensor& crf, const ApplyOptions& options) {
  const auto [camera_idx, camera_indices] = number_or_tensor(options.camera_idx, int64_t{-1});
  const auto [frame_idx, frame_indices] = number_or_tensor(options.frame_idx, int64_t{-1});
  c10::SymDimVector resolution;
  if (options.resolution.has_value()) {
    resolution.assign(options.resolution->begin(), options.resolution->end());
  }
  return kForward(rgb, exposure, vignetting, color, crf, options.pixel_coords, camera_indices,
                  frame_indices, camera_idx, frame_idx, resolution);
}

}  // namespace onepass::ops
