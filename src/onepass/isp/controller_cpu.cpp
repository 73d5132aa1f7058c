// Spreads the controller's cells over threads.
#include "onepass/isp/cell_simd.h"
#include "onepass/isp/controller.h"
#include "onepass/isp/controller_steps.h"

namespace onepass::isp {
namespace {

// Fixed, so that the sums do not depend on the number of threads.
CellGrid cut_into_runs(const ControllerInputs& inputs) { return {inputs.rgb, 256, 1024}; }

ControllerChoice choose(const ControllerInputs& inputs) {
  return {inputs.camera, inputs.controllers.front(), inputs.controllers.data(),
          inputs.skips_untrained};
}

CellTask task_for(const ControllerInputs& inputs, const CellGrid& grid, int64_t run) {
  CellTask task{inputs.rgb, grid, grid[run], {}};
  const Controller controller = choose(inputs)[task.run.image];
  for (int index = 0; index < CellWeights::kCopies; ++index) {
    task.weights.copy_part(controller, index);
  }
  return task;
}

}  // namespace

void controller_forward(const CpuContext& context, const ControllerInputs& inputs,
                        const Predictions& predictions) {
  const CellGrid grid = cut_into_runs(inputs);
  const auto loop = with_isa(context.isa, [](auto isa) { return CellLoops<isa>::forward; });
  predict(context, inputs, choose(inputs), grid, predictions, [&](CellSums* sums) {
    context.threads.for_each(grid.runs(), 1,
                             [&](int64_t run) { sums[run] = loop(task_for(inputs, grid, run)); });
  });
}

void controller_backward(const CpuContext& context, const ControllerInputs& inputs,
                         const Activations* activations, const ControllerGradients& gradients) {
  const CellGrid grid = cut_into_runs(inputs);
  const ControllerChoice controllers = choose(inputs);
  const auto loop = with_isa(context.isa, [](auto isa) { return CellLoops<isa>::backward; });
  const auto sum_cells = [&](const Deltas* deltas, CellGradients* sums) {
    context.threads.for_each(grid.runs(), 1, [&](int64_t run) {
      const CellTask task = task_for(inputs, grid, run);
      CellSums cell_deltas;
      find_cell_deltas(SerialTeam{}, controllers[task.run.image], deltas[task.run.image], grid,
                       task.run.bin, cell_deltas);
      sums[run] = loop(task, cell_deltas);
    });
  };
  propagate_back(context, inputs, controllers, grid, activations, gradients, sum_cells);
}

}  // namespace onepass::isp
