// The penalty that keeps the camera model's parameters from absorbing the scene's own colours.
// docs/camera-model.md has the terms.
#pragma once

#include "onepass/core/array_view.h"
#include "onepass/core/context.h"

namespace onepass::isp {

// A term whose weight is not positive is left out.
struct RegularizerWeights {
  float exposure_mean, vig_center, vig_channel, vig_non_pos, color_mean, crf_channel;
};

struct RegularizerInputs {
  StridedView<const void, 1> exposure;
  StridedView<const void, 3> vignetting;
  StridedView<const void, 2> color;
  StridedView<const void, 3> crf;
  RegularizerWeights weights;
};

// Contiguous, and written whole.
struct RegularizerGradients {
  Elements<void> exposure, vignetting, color, crf;
};

void regularizer_forward(const CpuContext& context, const RegularizerInputs& inputs, float* loss);
void regularizer_forward(const CudaContext& context, const RegularizerInputs& inputs, float* loss);

void regularizer_backward(const CpuContext& context, const RegularizerInputs& inputs,
                          const float* upstream, const RegularizerGradients& gradients);
void regularizer_backward(const CudaContext& context, const RegularizerInputs& inputs,
                          const float* upstream, const RegularizerGradients& gradients);

}  // namespace onepass::isp
