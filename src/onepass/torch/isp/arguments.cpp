#include "onepass/torch/isp/arguments.h"

#include <ATen/ExpandUtils.h>

#include <tuple>
#include <utility>
#include <vector>

#include "onepass/torch/checks.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {

namespace {

// Whether the last `own_dims` match, and the batch's dimensions before them broadcast.
bool is_shared_or_equal(c10::SymIntArrayRef given, c10::SymIntArrayRef wanted, size_t own_dims) {
  return given.size() >= own_dims && at::is_expandable_to(given, wanted) &&
         given.slice(given.size() - own_dims).equals(wanted.slice(wanted.size() - own_dims));
}

// With at most one dimension before the last `own_dims`.
Tensor as_one_batch(const Tensor& tensor, at::IntArrayRef batch, int64_t own_dims) {
  if (batch.size() <= 1) {
    return tensor;
  }
  std::vector<int64_t> sizes = batch.vec();
  sizes.resize(batch.size() + own_dims, -1);
  return tensor.expand(sizes).flatten(0, -1 - own_dims);
}

isp::PhotometricWeights checked_weights(const char* op, double ssim_weight) {
  TORCH_CHECK_VALUE(ssim_weight >= 0 && ssim_weight <= 1, "onepass.", op, ": ssim_weight is ",
                    ssim_weight, ", expected 0 to 1");
  return isp::PhotometricWeights::of_loss(static_cast<float>(ssim_weight));
}

}  // namespace

void check_channels_are_last(const char* op, const Tensor& rgb) {
  // A render may have alpha and depth after its colours; a picture has at most four planes.
  const SymInt first = rgb.sym_size(rgb.dim() == 2 ? 0 : -3);
  const bool has_planes = rgb.sym_size(-1) > 5 && first > 0 && first <= 4;
  Argument(op, "rgb", rgb)
      .has_shape(!has_planes, "the channels last, as in [H, W, 3]. This looks channels first: ",
                 rgb.dim() == 2 ? "pass rgb.T" : "pass rgb.movedim(-3, -1), which copies nothing");
}

void check_tables(const char* op, const CameraTables& tables, const Tensor& beside,
                  const char* beside_name) {
  const auto table = [&](const char* name, const Tensor& tensor) {
    return Argument(op, name, tensor).is_float().is_on(beside.device(), beside_name);
  };
  const auto& [exposure, vignetting, color, crf] = tables;
  table("exposure", exposure).has_shape(exposure.dim() == 1, "[frames]");
  const SymInt frames = exposure.sym_size(0);
  table("color", color)
      .has_shape(color.sym_sizes().equals({frames, isp::kColorValues}), "[", frames,
                 ", 8], a row for each exposure");
  table("vignetting", vignetting)
      .has_shape(vignetting.dim() == 3 &&
                     vignetting.sym_sizes().slice(1).equals({3, isp::kVignettingValues}),
                 "[cameras, 3, 5]");
  const SymInt cameras = vignetting.sym_size(0);
  table("crf", crf)
      .has_shape(crf.sym_sizes().equals({cameras, 3, isp::kCrfValues}), "[", cameras,
                 ", 3, 4], a row for each camera of vignetting");
}

void IndexArgument::check(const Tensor& rgb) const {
  if (!tensor.has_value()) {
    return;
  }
  const Argument argument(op, name, *tensor);
  argument.is_integer();
  const bool is_single = tensor->sym_numel() == 1;
  if (rgb.dim() == 4) {
    argument.has_shape(is_single || tensor->sym_sizes().equals({rgb.sym_size(0)}),
                       "one index, or [", rgb.sym_size(0), "]: one for each image");
  } else {
    argument.has_shape(is_single, "one index");
  }
  if (!tensor->is_cpu() || !is_single) {
    argument.is_on(rgb.device(), "rgb");
  }
}

isp::RowChoice IndexArgument::read(Call& call, int64_t rows, const Tensor& rgb) const {
  const auto checked = [&](int64_t row) {
    TORCH_CHECK_INDEX(row >= -1 && row < rows, "onepass.", op, ": ", name, " is ", row,
                      ", but there are ", rows, " ", counted,
                      "; expected an index below that, or None or -1 to skip");
    return row;
  };
  if (!tensor.has_value()) {
    return {rows, checked(number.expect_int())};
  }
  const IndexView indices = call.read_indices(*tensor);
  for (int64_t image = 0; tensor->is_cpu() && image < tensor->numel(); ++image) {
    checked(indices[image]);
  }
  return tensor->device() == rgb.device() ? isp::RowChoice{.rows = rows, .per_image = indices}
                                          : isp::RowChoice{rows, indices[0]};
}

CameraArguments CameraArguments::of(const Tensor& rgb, CameraTables tables,
                                    const CameraOptions& options) {
  CameraArguments args{rgb, std::move(tables), options.pixel_coords};
  std::tie(args.camera_idx, args.camera_indices) =
      number_or_tensor(options.camera_idx, int64_t{-1});
  std::tie(args.frame_idx, args.frame_indices) = number_or_tensor(options.frame_idx, int64_t{-1});
  if (options.resolution.has_value()) {
    args.resolution.append(options.resolution->begin(), options.resolution->end());
  }
  return args;
}

void CameraArguments::check_positions(const char* op) const {
  const c10::SymIntArrayRef sensor = resolution;
  TORCH_CHECK_VALUE(sensor.empty() || (sensor.size() == 2 && sensor[0] > 0 && sensor[1] > 0),
                    "onepass.", op, ": resolution is ", sensor,
                    ", expected a positive (width, height)");
  if (rgb.dim() == 2) {
    const bool has_camera = camera_indices.has_value() || camera_idx != -1;
    TORCH_CHECK_VALUE(!has_camera || (pixel_coords.has_value() && !resolution.empty()), "onepass.",
                      op, ": rgb holds rays, of shape ", rgb.sym_sizes(),
                      ", so vignetting needs both pixel_coords and resolution");
  } else if (!pixel_coords.has_value() && !resolution.empty()) {
    TORCH_CHECK_VALUE(sensor.equals({rgb.sym_size(-2), rgb.sym_size(-3)}), "onepass.", op,
                      ": resolution is ", sensor, ", expected rgb's own (width, height), [",
                      rgb.sym_size(-2), ", ", rgb.sym_size(-3),
                      "], with its channels last; a crop needs pixel_coords too");
  }
  if (pixel_coords.has_value()) {
    const Tensor& coords = *pixel_coords;
    c10::SymDimVector wanted(rgb.sym_sizes().begin(), rgb.sym_sizes().end());
    wanted.back() = 2;
    const c10::SymIntArrayRef whole = wanted;
    const c10::SymIntArrayRef given = coords.sym_sizes();
    const bool is_shared_by_batch = rgb.dim() == 4 &&
                                    (coords.dim() == 3 || (coords.dim() == 4 && given[0] == 1)) &&
                                    given.slice(coords.dim() - 3).equals(whole.slice(1));
    Argument(op, "pixel_coords", coords)
        .has_dtype({at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kLong, at::kInt},
                   "real numbers")
        .is_on(rgb.device(), "rgb")
        .has_shape(is_shared_by_batch || given.equals(whole), whole,
                   ": an (x, y) for each pixel of rgb, whose channels are last");
  }
}

void CameraArguments::check(const char* op) const {
  Argument(op, "rgb", rgb)
      .is_float()
      .has_shape(rgb.dim() >= 2 && rgb.dim() <= 4 && rgb.sym_size(-1) >= 3,
                 "[H, W, C], [B, H, W, C] or [N, C], with C = 3 or more channels last");
  // Either of these has to agree with rgb's shape, and so settles its layout.
  if (!pixel_coords.has_value() && resolution.empty()) {
    check_channels_are_last(op, rgb);
  }
  check_tables(op, tables, rgb, "rgb");
  camera(op).check(rgb);
  frame(op).check(rgb);
  check_positions(op);
}

isp::ApplyInputs CameraArguments::read(const char* op, Call& call, bool has_neutral_frame) const {
  isp::ApplyInputs inputs;
  inputs.rgb = call.read_strided<4>(rgb);
  if (pixel_coords.has_value()) {
    inputs.pixel_coords = call.read_strided<4>(as_float32(*pixel_coords));
  }
  const bool is_own_size = resolution.empty();
  inputs.sensor_width = is_own_size ? inputs.rgb.sizes[2] : resolution[0].expect_int();
  inputs.sensor_height = is_own_size ? inputs.rgb.sizes[1] : resolution[1].expect_int();
  inputs.tables = {call.read_floats(tables.exposure), call.read_floats(tables.vignetting),
                   call.read_floats(tables.color), call.read_floats(tables.crf)};
  inputs.camera = camera(op).read(call, tables.crf.size(0), rgb);
  inputs.frame = frame(op).read(call, tables.exposure.size(0), rgb);
  inputs.has_neutral_frame = has_neutral_frame;
  return inputs;
}

NumberList<double> as_weights(const RegularizerOptions& options) {
  return {options.exposure_mean, options.vig_center, options.vig_channel,
          options.vig_non_pos,   options.color_mean, options.crf_channel};
}

void check_regularizer_weights(const char* op, at::ArrayRef<double> weights) {
  TORCH_CHECK_VALUE(weights.size() == 6, "onepass.", op, ": there are ", weights.size(),
                    " weights, expected 6");
}

isp::RegularizerInputs read_regularizer(Call& call, const CameraTables& tables,
                                        at::ArrayRef<double> weights) {
  const auto weight = [&](size_t index) { return static_cast<float>(weights[index]); };
  return {call.read_strided<1>(tables.exposure),
          call.read_strided<3>(tables.vignetting),
          call.read_strided<2>(tables.color),
          call.read_strided<3>(tables.crf),
          {weight(0), weight(1), weight(2), weight(3), weight(4), weight(5)}};
}

void TargetArguments::check(const Tensor& image, const char* image_name) const {
  const c10::SymIntArrayRef sizes = image.sym_sizes();
  Argument(op, image_name, image)
      .is_float()
      .has_shape(image.dim() >= 3 && sizes.back() == 3, "[..., H, W, 3], with the channels last")
      .has_shape(pads || (image.sym_size(-3) >= isp::kWindowSide &&
                          image.sym_size(-2) >= isp::kWindowSide),
                 "H and W of 11 or more, for SSIM's window to fit with padding=\"valid\"; "
                 "use padding=\"same\" for smaller images");
  Argument(op, "target", target)
      .has_dtype({at::kFloat, at::kBFloat16, at::kHalf, at::kByte},
                 "float32, bfloat16, float16 or uint8")
      .is_on(image.device(), image_name)
      .has_shape(is_shared_or_equal(target.sym_sizes(), sizes, 3), sizes, " like ", image_name);
  if (mask.has_value()) {
    const c10::SymIntArrayRef pixels = sizes.slice(0, sizes.size() - 1);
    Argument(op, "mask", *mask)
        .has_dtype({at::kBool, at::kByte}, "bool or uint8, with no weights in between")
        .is_on(image.device(), image_name)
        .has_shape(is_shared_or_equal(mask->sym_sizes(), pixels, 2), pixels,
                   ": one value for each pixel");
  }
}

isp::PhotometricInputs TargetArguments::read(Call& call, const Tensor& image,
                                             isp::PhotometricWeights weights) const {
  const at::IntArrayRef batch = image.sizes().slice(0, image.dim() - 3);
  const isp::ImageView pred = call.read_strided<4>(as_one_batch(image, batch, 3));
  const Tensor photo = as_one_batch(target, batch, 3);
  return {pred.sizes[0],
          pred.sizes[1],
          pred.sizes[2],
          pred,
          photo.scalar_type() == at::kByte ? isp::SampleView(call.read_bytes<4>(photo))
                                           : isp::SampleView(call.read_strided<4>(photo)),
          mask.has_value() ? call.read_bytes<3>(as_one_batch(*mask, batch, 2)) : StridedBytes<3>{},
          pads,
          weights};
}

bool parse_padding(const char* op, const std::string& padding) {
  TORCH_CHECK_VALUE(padding == "same" || padding == "valid", "onepass.", op, ": padding is \"",
                    padding, "\", expected \"same\" or \"valid\"");
  return padding == "same";
}

void SsimWeightArgument::check(const Tensor& image, const char* image_name) const {
  if (!tensor.has_value()) {
    checked_weights(op, number);
    return;
  }
  const Argument argument(op, "ssim_weight", *tensor);
  argument.has_dtype({at::kFloat, at::kDouble, at::kHalf, at::kBFloat16}, "floating point")
      .is_single();
  if (!tensor->is_cpu()) {
    argument.is_on(image.device(), image_name);
  }
}

isp::PhotometricWeights SsimWeightArgument::read(Call& call) const {
  if (tensor.has_value() && !tensor->is_cpu()) {
    return {0, 0, 0, call.read_floats(*tensor)};
  }
  return checked_weights(op, tensor.has_value() ? tensor->item<double>() : number);
}

}  // namespace onepass::ops
