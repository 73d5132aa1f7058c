// The controller's kernels: a small network that predicts an image's exposure and colour values.
// docs/camera-model.md lists its layers. No feature map is stored, forward or backward.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "onepass/core/array_view.h"
#include "onepass/core/context.h"
#include "onepass/isp/apply.h"

namespace onepass::isp {

inline constexpr int kCellSide = 3;  // a cell is what the max pool turns into one value
inline constexpr int kGridSide = 5;  // a bin is what the average pool does
inline constexpr int kBins = kGridSide * kGridSide;
inline constexpr int kPooledChannels = 16;
inline constexpr int kCellChannels = 32;
inline constexpr int kFeatureChannels = 64;
inline constexpr int kPrior = kFeatureChannels * kBins;  // its place among the trunk's inputs
inline constexpr int kTrunkInputs = kPrior + 1;
inline constexpr int kHiddenUnits = 128;

namespace layer {
inline constexpr int kPixel = 0, kCell = 1, kFeature = 2;  // the three convolutions
inline constexpr int kTrunk = 3;                           // and the two after it
inline constexpr int kExposure = 6, kColor = 7;
inline constexpr int kCount = 8;

ONEPASS_INLINE constexpr int outputs(int layer) {
  switch (layer) {
    case kPixel:
      return kPooledChannels;
    case kCell:
      return kCellChannels;
    case kFeature:
      return kFeatureChannels;
    case kColor:
      return kColorValues;
    case kExposure:
      return 1;
    default:
      return kHiddenUnits;
  }
}

ONEPASS_INLINE constexpr int inputs(int layer) {
  switch (layer) {
    case kPixel:
      return 3;
    case kCell:
      return kPooledChannels;
    case kFeature:
      return kCellChannels;
    case kTrunk:
      return kTrunkInputs;
    default:
      return kHiddenUnits;
  }
}

// Where a layer's weight, followed by its bias, starts in a controller's gradient.
ONEPASS_INLINE constexpr int start(int layer) {
  int start = 0;
  for (int earlier = 0; earlier < layer; ++earlier) {
    start += outputs(earlier) * (inputs(earlier) + 1);
  }
  return start;
}
}  // namespace layer

inline constexpr int kControllerParameters = layer::start(layer::kCount);

struct Layer {
  const float* weight;  // [outputs, inputs], contiguous
  const float* bias;
};
using Controller = std::array<Layer, layer::kCount>;

// A new controller's two heads have biases of zero, and its first step of training moves them. So
// the weights themselves record this, through any checkpoint, copy or running average.
ONEPASS_INLINE bool has_trained(const Controller& controller) {
  int moved = *controller[layer::kExposure].bias != 0 ? 1 : 0;
  ONEPASS_UNROLL
  for (int value = 0; value < kColorValues; ++value) {
    moved += controller[layer::kColor].bias[value] != 0 ? 1 : 0;
  }
  return moved > 0;
}

// What forward leaves for backward, for one image.
struct Activations {
  std::array<std::array<float, kCellChannels>, kBins> means;
  std::array<float, kTrunkInputs> features;
  std::array<std::array<float, kHiddenUnits>, 3> hidden;
};

struct ControllerInputs {
  ImageView rgb;                     // at least one image, of at least one cell
  StridedView<const void, 1> prior;  // with no data, or where it is not finite, zeros
  std::span<const Controller> controllers;
  RowChoice camera;
  bool skips_untrained = false;  // whether a controller that has not trained predicts zeros
};

// An image with no camera gets zeros, and one whose index is out of range NaN.
struct Predictions {
  float* exposure;  // [images]
  float* color;     // [images, 8]
  Activations* activations;
};

struct ControllerGradients {
  const float* exposure;
  const float* color;
  float* prior;       // [images]
  float* parameters;  // [controllers, kControllerParameters], written whole
};

void controller_forward(const CpuContext& context, const ControllerInputs& inputs,
                        const Predictions& predictions);
void controller_forward(const CudaContext& context, const ControllerInputs& inputs,
                        const Predictions& predictions);

void controller_backward(const CpuContext& context, const ControllerInputs& inputs,
                         const Activations* activations, const ControllerGradients& gradients);
void controller_backward(const CudaContext& context, const ControllerInputs& inputs,
                         const Activations* activations, const ControllerGradients& gradients);

}  // namespace onepass::isp
