// The operators, for libtorch programs. They go through torch's dispatcher, so they have gradients,
// and behave as the Python functions of the same names: see docs/.
//
// An operator needs no entry here. It gets one when C++ programs are to call it.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace onepass::ops {

// One row for every image (-1 skips the stages), or a tensor with a row for each.
using RowIndex = std::variant<int64_t, at::Tensor>;

struct CameraOptions {
  RowIndex camera_idx = int64_t{-1};
  RowIndex frame_idx = int64_t{-1};
  std::optional<at::Tensor> pixel_coords = std::nullopt;
  std::optional<std::array<int64_t, 2>> resolution = std::nullopt;  // width, height
};

at::Tensor isp_apply(const at::Tensor& rgb, const at::Tensor& exposure,
                     const at::Tensor& vignetting, const at::Tensor& color, const at::Tensor& crf,
                     const CameraOptions& options = {});

at::Tensor isp_invert(const at::Tensor& rgb, const at::Tensor& exposure,
                      const at::Tensor& vignetting, const at::Tensor& color, const at::Tensor& crf,
                      const CameraOptions& options = {});

struct RegularizerOptions {
  double exposure_mean = 1;
  double vig_center = 0.02;
  double vig_channel = 0.1;
  double vig_non_pos = 0.01;
  double color_mean = 1;
  double crf_channel = 0.1;
};

// PPISP.get_regularization_loss.
at::Tensor isp_regularizer(const at::Tensor& exposure, const at::Tensor& vignetting,
                           const at::Tensor& color, const at::Tensor& crf,
                           const RegularizerOptions& options = {});

struct ControllerOptions {
  RowIndex camera_idx = int64_t{0};
  std::optional<at::Tensor> exposure_prior = std::nullopt;
};

struct ControllerPrediction {
  at::Tensor exposure;  // [images]
  at::Tensor color;     // [images, 8]
};

// `parameters` holds sixteen tensors for each camera, in the order of a controller's state dict.
ControllerPrediction isp_controller(const at::Tensor& rgb, at::TensorList parameters,
                                    const ControllerOptions& options = {});

struct SsimOptions {
  std::optional<at::Tensor> mask = std::nullopt;
  std::string padding = "valid";
};

at::Tensor isp_ssim(const at::Tensor& pred, const at::Tensor& target,
                    const SsimOptions& options = {});

struct PhotometricOptions {
  double ssim_weight = 0.2;
  SsimOptions ssim = {};
};

at::Tensor isp_photometric_loss(const at::Tensor& pred, const at::Tensor& target,
                                const PhotometricOptions& options = {});

struct CameraLossOptions {
  CameraOptions camera = {};
  PhotometricOptions photometric = {};
  RegularizerOptions regularizer = {};
  // To predict exposure and colour: the parameters of the one camera's controller, or of every
  // camera's if camera_idx is a tensor.
  // NOLINTNEXTLINE(readability-redundant-member-init): or GCC warns callers who omit it
  std::vector<at::Tensor> controllers = {};
  std::optional<at::Tensor> exposure_prior = std::nullopt;
};

struct CameraLoss {
  at::Tensor loss;
  at::Tensor image, l1, ssim, regularization;  // with no gradients
};

// PPISP.loss.
CameraLoss isp_camera_loss(const at::Tensor& rgb, const at::Tensor& target,
                           const at::Tensor& exposure, const at::Tensor& vignetting,
                           const at::Tensor& color, const at::Tensor& crf,
                           const CameraLossOptions& options = {});

struct TokenLossOptions {
  std::optional<at::Tensor> weight = std::nullopt;
  int64_t ignore_index = -100;
  std::string reduction = "mean";
  double label_smoothing = 0;
  double z_loss = 0;
  std::optional<double> softcap = std::nullopt;
  double logit_scale = 1;
};

struct CrossEntropyOptions {
  TokenLossOptions loss = {};
  bool inplace_backward = false;
};

at::Tensor cross_entropy(const at::Tensor& input, const at::Tensor& target,
                         const CrossEntropyOptions& options = {});

struct HeadOptions {
  std::optional<at::Tensor> linear_bias = std::nullopt;
  int64_t shift = 0;
  std::optional<int64_t> max_workspace_bytes = std::nullopt;
};

struct LinearCrossEntropyOptions {
  TokenLossOptions loss = {};
  HeadOptions head = {};
  std::optional<at::Tensor> token_weight = std::nullopt;
  std::optional<std::variant<double, at::Tensor>> normalizer = std::nullopt;
  bool return_stats = false;
};

struct LinearLoss {
  at::Tensor loss;
  at::Tensor tokens, correct, entropy, z_loss;  // undefined without return_stats
};

LinearLoss linear_cross_entropy(const at::Tensor& input, const at::Tensor& linear_weight,
                                const at::Tensor& target,
                                const LinearCrossEntropyOptions& options = {});

struct LogprobOptions {
  double temperature = 1;
  bool return_entropy = false;
  int64_t ignore_index = -100;
  std::optional<double> softcap = std::nullopt;
  double logit_scale = 1;
};

struct TokenLogprobs {
  at::Tensor logprobs;
  at::Tensor entropy;  // undefined without return_entropy
};

TokenLogprobs token_logprobs(const at::Tensor& input, const at::Tensor& target,
                             const LogprobOptions& options = {});

struct LinearLogprobOptions {
  LogprobOptions logprob = {};
  HeadOptions head = {};
};

TokenLogprobs linear_token_logprobs(const at::Tensor& input, const at::Tensor& linear_weight,
                                    const at::Tensor& target,
                                    const LinearLogprobOptions& options = {});

struct MultiTensorOptions {
  std::optional<at::Tensor> found_inf = std::nullopt;
};

struct Norms {
  at::Tensor total;
  at::Tensor per_tensor;
};

Norms l2_norm(at::TensorList tensors, const MultiTensorOptions& options = {});

void scale_(at::TensorList tensors, const std::variant<double, at::Tensor>& factor,
            const MultiTensorOptions& options = {});

}  // namespace onepass::ops
