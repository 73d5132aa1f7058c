// The arguments that the camera model's operators have in common.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>

#include "onepass/isp/apply.h"
#include "onepass/isp/photometric.h"
#include "onepass/isp/regularizer.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/schema_string.h"

namespace onepass::ops {

struct CameraTables {
  const at::Tensor &exposure, &vignetting, &color, &crf;
};

// `beside` is the argument whose device they must share.
void check_tables(const char* op, const CameraTables& tables, const at::Tensor& beside,
                  const char* beside_name);

// Refuses a shape such as [3, H, W], which would pass for a thin image with W channels.
void check_channels_are_last(const char* op, const at::Tensor& rgb);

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

#define ONEPASS_CAMERA_INPUTS                                                                \
  "Tensor rgb, Tensor exposure, Tensor vignetting, Tensor color, Tensor crf, "               \
  "Tensor? pixel_coords, Tensor? camera_indices, Tensor? frame_indices, SymInt camera_idx, " \
  "SymInt frame_idx, SymInt[] resolution"

// CameraOptions as that schema takes them.
struct Placement {
  std::optional<at::Tensor> camera_indices, frame_indices;
  int64_t camera_idx = -1, frame_idx = -1;
  c10::SymDimVector resolution;

  explicit Placement(const CameraOptions& options);
};

// Those of isp.apply.
struct CameraArguments {
  const char* op;
  const at::Tensor &rgb, &exposure, &vignetting, &color, &crf;
  const std::optional<at::Tensor>& pixel_coords;
  IndexArgument camera, frame;
  c10::SymIntArrayRef resolution;  // empty for the image's own
  bool neutral_frame;

  CameraArguments(const char* op, const at::Tensor& rgb, const at::Tensor& exposure,
                  const at::Tensor& vignetting, const at::Tensor& color, const at::Tensor& crf,
                  const std::optional<at::Tensor>& pixel_coords,
                  const std::optional<at::Tensor>& camera_indices,
                  const std::optional<at::Tensor>& frame_indices, const c10::SymInt& camera_idx,
                  const c10::SymInt& frame_idx, c10::SymIntArrayRef resolution, bool neutral_frame)
      : op(op),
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

  [[nodiscard]] CameraTables tables() const { return {exposure, vignetting, color, crf}; }
  void check() const;
  isp::ApplyInputs read(Call& call) const;

 private:
  void check_positions() const;
};

// Weights are in the order of isp::RegularizerWeights.
std::array<double, 6> as_weights(const RegularizerOptions& options);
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
bool parse_padding(const char* op, SchemaString padding);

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
