#include "onepass/torch/isp_arguments.h"

#include "onepass/torch/checks.h"

namespace onepass::ops {

using at::Tensor;
using c10::SymInt;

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

}  // namespace onepass::ops
