// The controller from the bins' sums onward, and back: dense layers, as steps for teams.
#pragma once

#include <array>
#include <cstdint>

#include "onepass/core/team.h"
#include "onepass/isp/cell_math.h"
#include "onepass/isp/controller.h"

namespace onepass::isp {

// Finds each image's controller in memory that the kernels can read.
struct ControllerChoice {
  RowChoice camera;
  Controller first;
  const Controller* all;  // null if there is only the first
  bool skips_untrained;

  // An image with none runs the first, and its results are replaced.
  ONEPASS_INLINE Controller operator[](int64_t image) const {
    if (all == nullptr) {
      return first;
    }
    const int64_t row = camera[image];
    return all[row < 0 ? 0 : row];
  }

  [[nodiscard]] ONEPASS_INLINE bool is_skipped(int64_t row) const {
    return skips_untrained && !has_trained(all == nullptr ? first : all[row]);
  }

  [[nodiscard]] ONEPASS_INLINE float if_chosen(int64_t image, float result) const {
    const int64_t row = camera[image];
    return select(row >= 0 && !is_skipped(row), result,
                  row == RowChoice::kOutOfRange ? kNaN : 0.0F);
  }
};

// The gradients by each layer's outputs, before its ReLU.
struct Deltas {
  std::array<float, kPrior> features;
  std::array<std::array<float, kHiddenUnits>, 3> hidden;
};

ONEPASS_INLINE float relu_gradient(float output, float grad) { return output <= 0 ? 0.0F : grad; }

// The gradient by each of a cell's channels after the ReLU, which all cells of a bin share.
template <typename Team>
ONEPASS_TEAM_CODE void find_cell_deltas(const Team& team, const Controller& controller,
                                        const Deltas& deltas, const CellGrid& grid, int bin,
                                        CellSums& cell_deltas) {
  const float* weight = controller[layer::kFeature].weight;
  team.template sum_columns<kCellChannels, 16>(
      kFeatureChannels,
      [&](int64_t feature, int channel) {
        return weight[feature * kCellChannels + channel] * deltas.features[feature * kBins + bin];
      },
      [&](int channel, float sum) {
        cell_deltas[channel] = sum / static_cast<float>(grid.cells_in(bin));
      });
}

// A task is a bin of an image.
struct AverageBins {
  static constexpr int kThreads = 256;
  ControllerChoice controllers;
  CellGrid grid;
  const CellSums* run_sums;
  StridedView<const void, 1> prior;
  Activations* activations;

  template <typename Team>
  ONEPASS_TEAM_CODE void operator()(const Team& team, int64_t task) const {
    const int64_t image = task / kBins;
    const auto bin = static_cast<int>(task % kBins);
    const Layer conv = controllers[image][layer::kFeature];
    Activations& own = activations[image];
    team.template sum_columns<kCellChannels>(
        grid.runs_per_bin(),
        [&](int64_t run, int channel) {
          return run_sums[task * grid.runs_per_bin() + run][channel];
        },
        [&](int channel, float sum) {
          own.means[bin][channel] = sum / static_cast<float>(grid.cells_in(bin));
        });
    team.template sum_rows<kFeatureChannels, kCellChannels>(
        [&](int feature, int channel) {
          return conv.weight[feature * kCellChannels + channel] * own.means[bin][channel];
        },
        [&](int feature, float sum) {
          own.features[feature * kBins + bin] = sum + conv.bias[feature];
          if (feature == 0 && bin == 0) {
            const float given = prior.data == nullptr ? 0.0F : prior(image);
            own.features[kPrior] = is_finite(given) ? given : 0.0F;
          }
        });
  }
};

// The trunk's first layer holds most of the weights, so a task is one unit of an image.
struct EnterTrunk {
  static constexpr int kThreads = 256;
  ControllerChoice controllers;
  Activations* activations;

  template <typename Team>
  ONEPASS_TEAM_CODE void operator()(const Team& team, int64_t task) const {
    const int64_t unit = task % kHiddenUnits;
    const Layer dense = controllers[task / kHiddenUnits][layer::kTrunk];
    const float bias = dense.bias[unit];
    Activations& own = activations[task / kHiddenUnits];
    team.template sum_columns<1>(
        kTrunkInputs,
        [&](int64_t input, int) {
          return dense.weight[unit * kTrunkInputs + input] * own.features[input];
        },
        [&](int, float sum) { own.hidden[0][unit] = at_least(sum + bias, 0.0F); });
  }
};

// The two heads as one layer: the colour values, then the exposure.
struct Heads {
  static constexpr int kOutputs = kColorValues + 1;
  Layer color, exposure;

  ONEPASS_INLINE explicit Heads(const Controller& controller)
      : color(controller[layer::kColor]), exposure(controller[layer::kExposure]) {}

  [[nodiscard]] ONEPASS_INLINE float weight(int output, int64_t unit) const {
    return output < kColorValues ? color.weight[int64_t{output} * kHiddenUnits + unit]
                                 : exposure.weight[unit];
  }
};

// Each of these layers waits for the last, and would then wait for its weights as well.
template <typename Team>
ONEPASS_TEAM_CODE void prefetch_upper_layers(const Team& team, const Controller& controller) {
  ONEPASS_UNROLL
  for (int index = layer::kTrunk + 1; index < layer::kCount; ++index) {
    team.prefetch(controller[index].weight, layer::outputs(index) * kHiddenUnits);
    team.prefetch(controller[index].bias, layer::outputs(index));
  }
}

// A task is an image.
struct FinishTrunk {
  static constexpr int kThreads = 1024;
  ControllerChoice controllers;
  Predictions predictions;

  template <typename Team>
  ONEPASS_TEAM_CODE void operator()(const Team& team, int64_t image) const {
    const Controller controller = controllers[image];
    auto& hidden = predictions.activations[image].hidden;
    prefetch_upper_layers(team, controller);
    ONEPASS_UNROLL
    for (int depth = 1; depth < 3; ++depth) {
      const Layer dense = controller[layer::kTrunk + depth];
      team.template sum_rows<kHiddenUnits, kHiddenUnits>(
          [&](int unit, int input) {
            return dense.weight[unit * kHiddenUnits + input] * hidden[depth - 1][input];
          },
          [&](int unit, float sum) {
            hidden[depth][unit] = at_least(sum + dense.bias[unit], 0.0F);
          });
    }
    const Heads heads(controller);
    team.template sum_rows<Heads::kOutputs, kHiddenUnits>(
        [&](int output, int unit) { return heads.weight(output, unit) * hidden[2][unit]; },
        [&](int output, float sum) {
          if (output < kColorValues) {
            predictions.color[image * kColorValues + output] =
                controllers.if_chosen(image, sum + heads.color.bias[output]);
          } else {
            predictions.exposure[image] = controllers.if_chosen(image, sum + *heads.exposure.bias);
          }
        });
  }
};

// What the backward steps share.
struct ControllerBackward {
  ControllerChoice controllers;
  const Activations* activations;
  ControllerGradients gradients;
  Deltas* deltas;
};

// A task is an image.
struct BackThroughTrunk : ControllerBackward {
  static constexpr int kThreads = 1024;

  template <typename Team>
  ONEPASS_TEAM_CODE void operator()(const Team& team, int64_t image) const {
    const Controller controller = controllers[image];
    const Heads heads(controller);
    const auto& hidden = activations[image].hidden;
    auto& own = deltas[image].hidden;
    prefetch_upper_layers(team, controller);
    team.for_each(kHiddenUnits, [&](int64_t unit) {
      float sum = heads.weight(kColorValues, unit) * gradients.exposure[image];
      ONEPASS_UNROLL
      for (int output = 0; output < kColorValues; ++output) {
        sum += heads.weight(output, unit) * gradients.color[image * kColorValues + output];
      }
      own[2][unit] = relu_gradient(hidden[2][unit], sum);
    });
    ONEPASS_UNROLL
    for (int depth = 1; depth >= 0; --depth) {
      const float* weight = controller[layer::kTrunk + depth + 1].weight;
      team.template sum_columns<kHiddenUnits, 16>(
          kHiddenUnits,
          [&](int64_t unit, int input) {
            return weight[unit * kHiddenUnits + input] * own[depth + 1][unit];
          },
          [&](int input, float sum) {
            own[depth][input] = relu_gradient(hidden[depth][input], sum);
          });
    }
  }
};

// A task is a group of the trunk's inputs for one image.
struct BackToFeatures : ControllerBackward {
  static constexpr int kThreads = 256;
  static constexpr int kGroup = 16;
  static constexpr int kTasksPerImage = ceil_div(kTrunkInputs, kGroup);

  template <typename Team>
  ONEPASS_TEAM_CODE void operator()(const Team& team, int64_t task) const {
    const int64_t image = task / kTasksPerImage;
    const int first = static_cast<int>(task % kTasksPerImage) * kGroup;
    const float* weight = controllers[image][layer::kTrunk].weight + first;
    Deltas& own = deltas[image];
    team.template sum_columns<kGroup>(
        kHiddenUnits,
        [&](int64_t unit, int input) {
          return first + input < kTrunkInputs
                     ? weight[unit * kTrunkInputs + input] * own.hidden[0][unit]
                     : 0.0F;
        },
        [&](int input, float sum) {
          if (first + input < kPrior) {
            own.features[first + input] = sum;
          } else if (first + input == kPrior) {
            gradients.prior[image] = controllers.if_chosen(image, sum);
          }
        });
  }
};

// A task is one output of one layer of one controller. It sums the gradients of that output's
// weights and bias over the images that chose the controller.
struct SumParameterGradients : ControllerBackward {
  static constexpr int kThreads = 256;
  static constexpr int kTasksPerController =
      kPooledChannels + kCellChannels + kFeatureChannels + 3 * kHiddenUnits + Heads::kOutputs;
  int64_t images;
  Divider runs_per_image;
  const CellGradients* run_gradients;

  template <typename Team>
  ONEPASS_TEAM_CODE void operator()(const Team& team, int64_t task) const {
    const int64_t camera = task / kTasksPerController;
    int output = static_cast<int>(task % kTasksPerController);
    int index = 0;
    for (; output >= layer::outputs(index); ++index) {
      output -= layer::outputs(index);
    }
    const int inputs = layer::inputs(index);
    float* target = gradients.parameters + camera * kControllerParameters + layer::start(index);
    const auto store = [&](int input, float sum) {
      target[input < inputs ? output * inputs + input : layer::outputs(index) * inputs + output] =
          sum;
    };
    const bool is_used = !controllers.is_skipped(camera);
    const auto if_own = [&](int64_t image, float term) {
      return is_used && controllers.camera[image] == camera ? term : 0.0F;
    };

    if (index <= layer::kCell) {
      team.template sum_columns<kPooledChannels + 1, 16>(
          images * runs_per_image.divisor(),
          [&](int64_t run, int input) {
            const CellGradients& own = run_gradients[run];
            return if_own(runs_per_image.divide(run).quotient, index == layer::kCell
                                                                   ? own.cell[output][input]
                                                                   : own.pixel[output][input % 4]);
          },
          [&](int input, float sum) {
            if (input <= inputs) {
              store(input, sum);
            }
          });
    } else if (index == layer::kFeature) {
      team.template sum_columns<kCellChannels + 1, 4>(
          images * kBins,
          [&](int64_t row, int input) {
            const int64_t image = row / kBins;
            const int64_t bin = row % kBins;
            const float mean = input < inputs ? activations[image].means[bin][input] : 1.0F;
            return if_own(image, deltas[image].features[int64_t{output} * kBins + bin] * mean);
          },
          store);
    } else {
      team.for_each(inputs + 1, [&](int64_t input) {
        double sum = 0;
        for (int64_t image = 0; image < images; ++image) {
          const float value = input < inputs ? dense_inputs(image, index)[input] : 1.0F;
          sum += if_own(image, dense_delta(image, index, output) * value);
        }
        store(static_cast<int>(input), static_cast<float>(sum));
      });
    }
  }

 private:
  [[nodiscard]] ONEPASS_INLINE const float* dense_inputs(int64_t image, int index) const {
    const Activations& own = activations[image];
    return index == layer::kTrunk
               ? own.features.data()
               : own.hidden[index < layer::kExposure ? index - layer::kTrunk - 1 : 2].data();
  }

  [[nodiscard]] ONEPASS_INLINE float dense_delta(int64_t image, int index, int output) const {
    if (index < layer::kExposure) {
      return deltas[image].hidden[index - layer::kTrunk][output];
    }
    return index == layer::kColor ? gradients.color[image * kColorValues + output]
                                  : gradients.exposure[image];
  }
};

// The order of the steps. `sum_cells(run_sums)` fills a CellSums for each run of the grid.
template <typename Context, typename SumCells>
void predict(const Context& context, const ControllerInputs& inputs,
             const ControllerChoice& controllers, const CellGrid& grid,
             const Predictions& predictions, const SumCells& sum_cells) {
  const int64_t images = inputs.rgb.sizes[0];
  auto* run_sums = context.scratch.template array<CellSums>(grid.runs());
  sum_cells(run_sums);
  run_teams(context, images * kBins,
            AverageBins{controllers, grid, run_sums, inputs.prior, predictions.activations});
  run_teams(context, images * kHiddenUnits, EnterTrunk{controllers, predictions.activations});
  run_teams(context, images, FinishTrunk{controllers, predictions});
}

// Likewise, with `sum_cells(deltas, run_gradients)`.
template <typename Context, typename SumCells>
void propagate_back(const Context& context, const ControllerInputs& inputs,
                    const ControllerChoice& controllers, const CellGrid& grid,
                    const Activations* activations, const ControllerGradients& gradients,
                    const SumCells& sum_cells) {
  const int64_t images = inputs.rgb.sizes[0];
  const ControllerBackward shared{controllers, activations, gradients,
                                  context.scratch.template array<Deltas>(images)};
  auto* run_gradients = context.scratch.template array<CellGradients>(grid.runs());
  run_teams(context, images, BackThroughTrunk{shared});
  run_teams(context, images * BackToFeatures::kTasksPerImage, BackToFeatures{shared});
  sum_cells(shared.deltas, run_gradients);
  run_teams(context, inputs.camera.rows * SumParameterGradients::kTasksPerController,
            SumParameterGradients{shared, images, Divider(grid.runs() / images), run_gradients});
}

}  // namespace onepass::isp
