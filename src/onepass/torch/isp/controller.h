// The controller's kernels with their checks, for an operator that runs it as one of its steps.
#pragma once

#include <vector>

#include "onepass/torch/fields.h"

namespace onepass::ops {

// Sixteen parameters for each camera, and which camera took each image.
struct Controllers {
  ONEPASS_FIELDS((TensorList, parameters), (OptionalTensor, camera_indices), (SymInt, camera_idx),
                 (bool, skips_untrained, false));
};

struct ControllerArguments {
  ONEPASS_FIELDS((Tensor, rgb), (OptionalTensor, prior), (Controllers, controllers));
};

// With a row for each image.
struct FrameValues {
  ONEPASS_FIELDS((Tensor, exposure), (Tensor, color));
};

struct ControllerResults {
  ONEPASS_FIELDS((FrameValues, predicted), (Tensor, activations));
};

struct ControllerSaved {
  ONEPASS_FIELDS((Tensor, activations), (Tensor, rgb), (Controllers, controllers));
};

struct ControllerBackwardArguments {
  ONEPASS_FIELDS((Tensor, grad_exposure), (Tensor, grad_color), (ControllerSaved, saved));
};

// The arguments that get gradients, or those gradients.
struct ControllerTensors {
  ONEPASS_FIELDS((Tensor, prior), (std::vector<Tensor>, parameters));
};

struct ControllerGradients {
  // The prior's has a value for each image. Autograd sums them for a prior that the images share.
  ONEPASS_FIELDS((Tensor, prior), (Tensor, all_parameters));

  // With a view of `all_parameters` for each parameter.
  [[nodiscard]] ControllerTensors by_tensor(TensorList parameters) const;
};

ControllerResults run_controller(const ControllerArguments& args);
ControllerGradients run_controller_backward(const ControllerBackwardArguments& args);

}  // namespace onepass::ops
