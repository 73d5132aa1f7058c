// The controller's kernels with their checks, for an operator that runs it as one of its steps.
// With no `camera_indices`, the first sixteen parameters serve every image.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

namespace onepass::ops {

// The exposures, the colours, and the activations that backward needs.
std::tuple<at::Tensor, at::Tensor, at::Tensor> run_controller(
    const at::Tensor& rgb, const std::optional<at::Tensor>& prior, at::TensorList parameters,
    const std::optional<at::Tensor>& camera_indices, bool skips_untrained);

// Each image's gradient by its prior, and those of all the parameters in one tensor.
std::tuple<at::Tensor, at::Tensor> run_controller_backward(
    const at::Tensor& grad_exposure, const at::Tensor& grad_color, const at::Tensor& activations,
    const at::Tensor& rgb, at::TensorList parameters,
    const std::optional<at::Tensor>& camera_indices, bool skips_untrained);

// Appends a view of that one tensor for each parameter.
void append_controller_gradients(const at::Tensor& all_gradients, int64_t parameters,
                                 std::vector<at::Tensor>& gradients);

}  // namespace onepass::ops
