// The arguments that the camera model's operators have in common.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <string>

#include "onepass/isp/apply.h"
#include "onepass/isp/photometric.h"
#include "onepass/isp/regularizer.h"
#include "onepass/torch/fields.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"

namespace onepass::ops {

struct CameraTables {
  ONEPASS_FIELDS((Tensor, exposure), (Tensor, vignetting), (Tensor, color), (Tensor, crf));
};

// Where a kernel writes the tables' gradients.
struct TableResults {
  Result exposure, vignetting, color, crf;

  // One `result_like(table)` for each.
  template <typename ResultLike>
  static TableResults of(const CameraTables& tables, const ResultLike& result_like) {
    return {result_like(tables.exposure), result_like(tables.vignetting), result_like(tables.color),
            result_like(tables.crf)};
  }

  [[nodiscard]] isp::Tables<float> floats() const {
    return {exposure.data<float>(), vignetting.data<float>(), color.data<float>(),
            crf.data<float>()};
  }
  [[nodiscard]] CameraTables tensors() const {
    return {exposure.tensor(), vignetting.tensor(), color.tensor(), crf.tensor()};
  }
};

// Whether backward is to find the image's gradient, and whether the tables'.
using ImageAndTables = std::array<bool, 2>;

// `beside` is the argument whose device they must share.
void check_tables(const char* op, const CameraTables& tables, const at::Tensor& beside,
                  const char* beside_name);

// Refuses a shape such as [3, H, W], which would pass for a thin image with W channels.
void check_channels_are_last(const char* op, const at::Tensor& rgb);

inline SymInt count_images(const Tensor& rgb) { return rgb.dim() == 4 ? rgb.sym_size(0) : 1; }

// The tensor, where there is one, replaces the number.
struct IndexArgument {
  const char* op;
  const std::optional<at::Tensor>& tensor;
  const c10::SymInt& number;
  const char* name;
  const char* counted;

  void check(const at::Tensor& rgb) const;
  // Indices on the host are checked against `rows`; those on a GPU are never read back.
  isp::RowChoice read(Call& call, int64_t rows, const at::Tensor& rgb) const;
};

// Those of isp.apply. `op` names the operator in errors.
struct CameraArguments {
  ONEPASS_FIELDS((Tensor, rgb), (CameraTables, tables), (OptionalTensor, pixel_coords),
                 (OptionalTensor, camera_indices), (OptionalTensor, frame_indices),
                 (SymInt, camera_idx), (SymInt, frame_idx),
                 (NumberList<SymInt>, resolution));  // empty for the image's own

  static CameraArguments of(const Tensor& rgb, CameraTables tables, const CameraOptions& options);

  [[nodiscard]] IndexArgument camera(const char* op) const {
    return {op, camera_indices, camera_idx, "camera_idx", "cameras"};
  }
  [[nodiscard]] IndexArgument frame(const char* op) const {
    return {op, frame_indices, frame_idx, "frame_idx", "frames"};
  }
  void check(const char* op) const;
  isp::ApplyInputs read(const char* op, Call& call, bool has_neutral_frame) const;

 private:
  void check_positions(const char* op) const;
};

// Weights are in the order of isp::RegularizerWeights.
NumberList<double> as_weights(const RegularizerOptions& options);
void check_regularizer_weights(const char* op, at::ArrayRef<double> weights);
isp::RegularizerInputs read_regularizer(Call& call, const CameraTables& tables,
                                        at::ArrayRef<double> weights);

// What the photometric loss compares an image with, and how.
struct TargetArguments {
  const char* op;
  const at::Tensor& target;
  const std::optional<at::Tensor>& mask;
  bool pads;

  void check(const at::Tensor& image, const char* image_name) const;
  isp::PhotometricInputs read(Call& call, const at::Tensor& image,
                              isp::PhotometricWeights weights) const;
};

// Whether `padding` is "same".
bool parse_padding(const char* op, const std::string& padding);

// The tensor, where there is one, replaces the number.
struct SsimWeightArgument {
  const char* op;
  double number;
  const std::optional<at::Tensor>& tensor;

  void check(const at::Tensor& image, const char* image_name) const;
  // A value on the host is checked; one on a GPU is never read back.
  isp::PhotometricWeights read(Call& call) const;
};

}  // namespace onepass::ops
