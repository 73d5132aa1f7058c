// What the multi-tensor operators share: the checks of a list, and its flag.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "onepass/multi_tensor/kernels.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/ownership.h"

namespace onepass::ops {

// Returns the list's device. An empty list takes the flag's, or else the CPU.
inline at::Device check_list(const char* op, at::TensorList tensors,
                             const std::optional<at::Tensor>& found_inf) {
  const at::Device if_empty = found_inf.has_value() ? found_inf->device() : at::kCPU;
  const at::Device device = tensors.empty() ? if_empty : tensors[0].device();
  for (int64_t index = 0; index < std::ssize(tensors); ++index) {
    Argument(op, "tensors", tensors[index], index).is_float().is_on(device, "tensors[0]");
  }
  if (found_inf.has_value()) {
    Argument(op, "found_inf", *found_inf)
        .has_dtype({at::kFloat, at::kInt}, "float32 or int32")
        .is_single()
        .is_on(device, "tensors[0]");
  }
  return device;
}

// Threads would race over memory that stands in a written list twice, as a tied weight's gradient
// can, or that is also in `sources` as anything but the same tensor at the same position.
void check_no_overlap(const char* op, const char* name, at::TensorList written,
                      at::TensorList sources = {});

inline std::vector<FlatView<const void>> read_list(Call& call, at::TensorList tensors,
                                                   Order order = Order::kOfMemory) {
  std::vector<FlatView<const void>> views;
  views.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    views.push_back(call.read_flat(tensor, order));
  }
  return views;
}

inline std::vector<FlatView<void>> write_list(Call& call, at::TensorList tensors,
                                              Order order = Order::kOfMemory,
                                              OldValues old_values = OldValues::kRead) {
  std::vector<FlatView<void>> views;
  views.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    views.push_back(call.write_flat(tensor, order, old_values));
  }
  return views;
}

inline multi_tensor::Flag write_flag(const std::optional<at::Tensor>& found_inf) {
  if (!found_inf.has_value()) {
    return {};
  }
  return {Call::write_single(*found_inf), found_inf->scalar_type() == at::kFloat};
}

}  // namespace onepass::ops
