// Each lane takes a cell.
#include "onepass/isp/cell_simd.h"

#include <array>
#include <cstdint>

#include "onepass/core/lanes.h"

namespace onepass::isp {
namespace {

using V = WideLanes;
using Cells = std::array<V, kCellValues>;
using Pooled = std::array<V, kPooledChannels>;

// Lanes past the run's end repeat its last cell. Returns which lanes come before it.
V::Mask gather(const CellTask& task, int64_t first, Cells& cells) {
  const int64_t left = task.run.end - first;
  std::array<std::array<float, V::kCount>, kCellValues> planes;
  with_element_type(task.rgb.dtype, [&]<typename T>(T) {
    for (int lane = 0; lane < V::kCount; ++lane) {
      auto values = task.grid.load<T>(task.rgb, task.run, first + (lane < left ? lane : left - 1));
      clear_bad_values(values);
      for (int value = 0; value < kCellValues; ++value) {
        planes[value][lane] = values[value];
      }
    }
  });
  for (int value = 0; value < kCellValues; ++value) {
    cells[value] = V::load(planes[value].data());
  }
  return V::numbers() < static_cast<float>(left);
}

void pool(const CellWeights& weights, const Cells& cells, Pooled& pooled) {
  for (int channel = 0; channel < kPooledChannels; ++channel) {
    pooled[channel] = pooled_channel(weights.pixel[channel], cells);
  }
}

// The gradient of a pooled channel belongs to the first pixel that gave its maximum.
ONEPASS_INLINE void add_pixel_gradients(const std::array<float, 4>& weights, const Cells& cells,
                                        const V& grad, std::array<LaneSum, 4>& sums) {
  V largest = pixel_response(weights, cells, 0);
  std::array<V, 3> winner{cells[0], cells[1], cells[2]};
  for (int pixel = 1; pixel < kCellPixels; ++pixel) {
    const V response = pixel_response(weights, cells, pixel);
    ONEPASS_UNROLL
    for (int c = 0; c < 3; ++c) {
      winner[c] = select(largest < response, cells[3 * pixel + c], winner[c]);
    }
    largest = at_least(largest, response);
  }
  ONEPASS_UNROLL
  for (int c = 0; c < 3; ++c) {
    sums[c] += grad * winner[c];
  }
  sums[3] += grad;
}

template <size_t kCount>
std::array<float, kCount> totals(const std::array<LaneSum, kCount>& sums) {
  std::array<float, kCount> totals;
  for (size_t index = 0; index < kCount; ++index) {
    totals[index] = sums[index].total();
  }
  return totals;
}

}  // namespace

template <CpuIsa kIsa>
CellSums CellLoops<kIsa>::forward(const CellTask& task) {
  std::array<LaneSum, kCellChannels> sums;
  Cells cells;
  Pooled pooled;
  for (int64_t first = task.run.first; first < task.run.end; first += V::kCount) {
    const V::Mask is_real = gather(task, first, cells);
    pool(task.weights, cells, pooled);
    for (int channel = 0; channel < kCellChannels; ++channel) {
      const V value = at_least(cell_channel(task.weights.cell[channel], pooled), 0.0F);
      sums[channel] += select(is_real, value, 0.0F);
    }
  }
  return totals(sums);
}

template <CpuIsa kIsa>
CellGradients CellLoops<kIsa>::backward(const CellTask& task, const CellSums& deltas) {
  const CellWeights& weights = task.weights;
  std::array<std::array<LaneSum, 4>, kPooledChannels> pixel_sums;
  std::array<std::array<LaneSum, kPooledChannels + 1>, kCellChannels> cell_sums;
  Cells cells;
  Pooled pooled;
  std::array<V, kCellChannels> grads;
  for (int64_t first = task.run.first; first < task.run.end; first += V::kCount) {
    const V::Mask is_real = gather(task, first, cells);
    pool(weights, cells, pooled);
    for (int channel = 0; channel < kCellChannels; ++channel) {
      const V grad = select(cell_channel(weights.cell[channel], pooled) <= 0.0F, 0.0F,
                            select(is_real, deltas[channel], 0.0F));
      for (int input = 0; input < kPooledChannels; ++input) {
        cell_sums[channel][input] += grad * pooled[input];
      }
      cell_sums[channel][kPooledChannels] += grad;
      grads[channel] = grad;
    }
    for (int input = 0; input < kPooledChannels; ++input) {
      V grad = 0.0F;
      for (int channel = 0; channel < kCellChannels; ++channel) {
        grad += grads[channel] * weights.cell[channel][input];
      }
      add_pixel_gradients(weights.pixel[input], cells, select(pooled[input] <= 0.0F, 0.0F, grad),
                          pixel_sums[input]);
    }
  }
  CellGradients gradients;
  for (int channel = 0; channel < kPooledChannels; ++channel) {
    gradients.pixel[channel] = totals(pixel_sums[channel]);
  }
  for (int channel = 0; channel < kCellChannels; ++channel) {
    gradients.cell[channel] = totals(cell_sums[channel]);
  }
  return gradients;
}

template struct CellLoops<kThisIsa>;

}  // namespace onepass::isp
