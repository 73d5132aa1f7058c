// The controller on the GPU: each way, one kernel over the image and three small ones.
#include <algorithm>
#include <array>

#include "block_team.cuh"
#include "isp/cells_backward.cuh"
#include "isp/cells_forward.cuh"
#include "launch.cuh"
#include "onepass/isp/controller.h"
#include "onepass/isp/controller_steps.h"

namespace onepass::isp {
namespace {

constexpr int kControllersPerLaunch = 30;
using ControllerGroup = std::array<Controller, kControllersPerLaunch>;

__global__ void store_controllers(const __grid_constant__ ControllerGroup group,
                                  Controller* target) {
  target[cuda::thread_index()] = group[cuda::thread_index()];
}

// The addresses of several controllers reach the GPU as kernel parameters, which graphs capture.
ControllerChoice choose(const CudaContext& context, const ControllerInputs& inputs) {
  const int64_t count = std::ssize(inputs.controllers);
  Controller* all = count > 1 ? context.scratch.array<Controller>(count) : nullptr;
  for (int64_t first = 0; all != nullptr && first < count; first += kControllersPerLaunch) {
    const int size = narrow(std::min<int64_t>(count - first, kControllersPerLaunch));
    ControllerGroup group{};
    std::ranges::copy(inputs.controllers.subspan(first, size), group.begin());
    cuda::launch(context, store_controllers, 1, {size}, group, all + first);
  }
  return {inputs.camera, inputs.controllers.front(), all, inputs.skips_untrained};
}

}  // namespace

void controller_forward(const CudaContext& context, const ControllerInputs& inputs,
                        const Predictions& predictions) {
  const auto kernel =
      with_element_type(inputs.rgb.dtype, []<typename T>(T) { return sum_cells<T>; });
  const CellGrid grid(inputs.rgb, 2 * cuda::resident_blocks(kernel, {kCellThreads}), kCellStep);
  const ControllerChoice controllers = choose(context, inputs);
  predict(context, inputs, controllers, grid, predictions, [&](CellSums* sums) {
    cuda::launch(context, kernel, grid.runs(), {kCellThreads}, inputs.rgb, grid, controllers, sums);
  });
}

void controller_backward(const CudaContext& context, const ControllerInputs& inputs,
                         const Activations* activations, const ControllerGradients& gradients) {
  const auto kernel =
      with_element_type(inputs.rgb.dtype, []<typename T>(T) { return sum_cell_gradients<T>; });
  const CellGrid grid(inputs.rgb, cuda::resident_blocks(kernel, {kCellThreads}), kCellThreads);
  const ControllerChoice controllers = choose(context, inputs);
  propagate_back(context, inputs, controllers, grid, activations, gradients,
                 [&](const Deltas* deltas, CellGradients* sums) {
                   cuda::launch(context, kernel, grid.runs(), {kCellThreads}, inputs.rgb, grid,
                                controllers, deltas, sums);
                 });
}

}  // namespace onepass::isp
