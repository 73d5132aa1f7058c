// onepass._C. Importing it loads the operators, which Python reaches through torch.ops; bound here
// are what involves no tensor and the optimiser's batches.
#include <pybind11/pybind11.h>

#include "calibration.h"
#include "onepass/core/cpu_isa.h"
#include "onepass/core/host_memory.h"
#include "onepass/torch/build.h"
#include "onepass/torch/losses/rank_comparison.h"
#include "optimizer.h"

PYBIND11_MODULE(_C, module) {
  module.def("has_cuda_kernels", &onepass::ops::has_cuda_kernels);
  module.def("has_fused_head",
             [](c10::DeviceIndex gpu) { return onepass::ops::has_fused_head({c10::kCUDA, gpu}); });
  module.def("cpu_isa", [] { return onepass::name_of(onepass::best_cpu_isa()); });
  module.def("host_bytes_in_use", &onepass::host_bytes_in_use);
  module.def("release_free_host_pages", &onepass::release_free_host_pages,
             pybind11::call_guard<pybind11::gil_scoped_release>());
  module.def("rank_comparisons", &onepass::ops::rank_comparisons);
  module.def("refuse_comparison", &onepass::ops::refuse_comparison,
             pybind11::call_guard<pybind11::gil_scoped_release>());
  onepass::bind_calibration(module);
  onepass::bind_optimizer(module);
}
