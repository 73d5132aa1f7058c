// The camera operator without torch.ops, whose boxing of twelve arguments shows in a small step.
// The call still goes through the dispatcher, so autograd and dispatch modes see no difference.
#include "direct_call.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <vector>

namespace onepass {
namespace {

namespace py = pybind11;
using Tensor = const at::Tensor&;
using OptionalTensor = const std::optional<at::Tensor>&;

at::Tensor isp_apply(Tensor rgb, Tensor exposure, Tensor vignetting, Tensor color, Tensor crf,
                     OptionalTensor pixel_coords, OptionalTensor camera_indices,
                     OptionalTensor frame_indices, int64_t camera_idx, int64_t frame_idx,
                     const std::vector<int64_t>& resolution, bool neutral_frame) {
  static const auto handle =
      c10::Dispatcher::singleton()
          .findSchemaOrThrow("onepass::isp_apply", "")
          .typed<at::Tensor(Tensor, Tensor, Tensor, Tensor, Tensor, OptionalTensor, OptionalTensor,
                            OptionalTensor, c10::SymInt, c10::SymInt, c10::SymIntArrayRef, bool)>();
  return handle.call(rgb, exposure, vignetting, color, crf, pixel_coords, camera_indices,
                     frame_indices, camera_idx, frame_idx, c10::fromIntArrayRefSlow(resolution),
                     neutral_frame);
}

}  // namespace

void bind_direct_call(py::module_& module) {
  module.def("isp_apply", torch::wrap_pybind_function_no_gil(isp_apply));
  // For any other types, torch.ops converts them or names the wrong one.
  module.def("isp_apply", [](const py::args& args) {
    return py::module_::import("torch")
        .attr("ops")
        .attr("onepass")
        .attr("isp_apply")
        .attr("default")(*args);
  });
}

}  // namespace onepass
