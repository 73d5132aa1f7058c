// The part of the controller that runs for every cell of an image: the first two convolutions, with
// the max pool between them. The third is linear, so it waits until the bins have been averaged.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "onepass/core/index.h"
#include "onepass/core/scalar_math.h"
#include "onepass/isp/controller.h"

namespace onepass::isp {

inline constexpr int kCellPixels = kCellSide * kCellSide;
inline constexpr int kCellValues = 3 * kCellPixels;

// A run of one bin's cells, which are numbered row by row.
struct CellRun {
  int64_t image;
  int bin;
  int64_t first, end;
};

// Cuts images into bins, and each bin into equally many runs. As in torch's adaptive pool,
// neighbouring bins share a row or a column where five does not divide the cells.
class CellGrid {
 public:
  // Aims for `wanted_runs` in all, of a multiple of `granule` cells.
  CellGrid(const ImageView& rgb, int64_t wanted_runs, int64_t granule) : images_(rgb.sizes[0]) {
    for (int index = 0; index < kGridSide; ++index) {
      rows_[index] = side(rgb.sizes[1] / kCellSide, index);
      columns_[index] = side(rgb.sizes[2] / kCellSide, index);
    }
    int64_t largest = 0;
    for (int bin = 0; bin < kBins; ++bin) {
      largest = std::max(largest, cells_in(bin));
    }
    const int64_t wanted_parts = std::max<int64_t>(wanted_runs / (images_ * kBins), 1);
    run_length_ =
        std::min(ceil_div(largest, wanted_parts * granule) * granule, int64_t{kLongestRun});
    parts_ = Divider(ceil_div(largest, run_length_));
  }

  [[nodiscard]] ONEPASS_INLINE int64_t runs_per_bin() const { return parts_.divisor(); }
  [[nodiscard]] ONEPASS_INLINE int64_t runs() const { return images_ * kBins * runs_per_bin(); }

  [[nodiscard]] ONEPASS_INLINE int64_t cells_in(int bin) const {
    return rows_[bin / kGridSide].count.divisor() * columns_[bin % kGridSide].count.divisor();
  }

  // The last runs of a small bin may be empty.
  ONEPASS_INLINE CellRun operator[](int64_t index) const {
    const auto [image_and_bin, part] = parts_.divide(index);
    const auto bin = static_cast<int>(image_and_bin % kBins);
    const int64_t first = part * run_length_;
    const int64_t cells = cells_in(bin);
    return {image_and_bin / kBins, bin, first,
            first + run_length_ < cells ? first + run_length_ : cells};
  }

  // The cell's pixels row by row, three channels each.
  template <typename T>
  [[nodiscard]] ONEPASS_INLINE std::array<float, kCellValues> load(const ImageView& rgb,
                                                                   const CellRun& run,
                                                                   int64_t cell) const {
    const Side& rows = rows_[run.bin / kGridSide];
    const Side& columns = columns_[run.bin % kGridSide];
    const auto [row, column] = columns.count.divide(cell);
    const T* corner = rgb.as<T>() + run.image * rgb.strides[0] +
                      (rows.first + row) * kCellSide * rgb.strides[1] +
                      (columns.first + column) * kCellSide * rgb.strides[2];
    std::array<float, kCellValues> values;
    ONEPASS_UNROLL
    for (int pixel = 0; pixel < kCellPixels; ++pixel) {
      const T* source =
          corner + pixel / kCellSide * rgb.strides[1] + pixel % kCellSide * rgb.strides[2];
      ONEPASS_UNROLL
      for (int c = 0; c < 3; ++c) {
        values[3 * pixel + c] = to_float(source[c * rgb.strides[3]]);
      }
    }
    return values;
  }

 private:
  // Runs are summed in float32, which this keeps accurate.
  static constexpr int64_t kLongestRun = 8192;

  struct Side {
    int64_t first = 0;
    Divider count;
  };

  static Side side(int64_t cells, int index) {
    const int64_t first = index * cells / kGridSide;
    return {first, Divider(ceil_div((index + 1) * cells, kGridSide) - first)};
  }

  int64_t images_;
  std::array<Side, kGridSide> rows_, columns_;
  int64_t run_length_;
  Divider parts_;
};

// A value that no render can mean is read as 0, or it would decide the whole image's exposure.
ONEPASS_INLINE void clear_bad_values(std::array<float, kCellValues>& cell) {
  constexpr float kBrightest = 65504;  // as in float16
  float total = 0;
  ONEPASS_UNROLL
  for (const float value : cell) {
    total += fabsf(value);
  }
  if (total <= kBrightest) [[likely]] {
    return;
  }
  ONEPASS_UNROLL
  for (float& value : cell) {
    value = fabsf(value) <= kBrightest ? value : 0.0F;
  }
}

// Each row is a channel's weights and then its bias, as are those of CellGradients.
struct alignas(16) CellWeights {
  std::array<std::array<float, 4>, kPooledChannels> pixel;
  std::array<std::array<float, kPooledChannels + 4>, kCellChannels> cell;  // padded for alignment

  // For each index below kCopies, in any order.
  static constexpr int kCopies = 128;
  ONEPASS_INLINE void copy_part(const Controller& controller, int index) {
    const Layer first = controller[layer::kPixel];
    const Layer second = controller[layer::kCell];
    const int row = index / 4;
    const int column = index % 4;
    std::array<float, 4> values;
    ONEPASS_UNROLL
    for (int step = 0; step < 4; ++step) {
      values[step] = second.weight[4 * index + step];
    }
    const float bias = second.bias[row];
    if (row < kPooledChannels) {
      pixel[row][column] = column < 3 ? first.weight[3 * row + column] : first.bias[row];
    }
    ONEPASS_UNROLL
    for (int step = 0; step < 4; ++step) {
      cell[row][4 * column + step] = values[step];
    }
    cell[row][kPooledChannels + column] = bias;
  }
};

using CellSums = std::array<float, kCellChannels>;

struct CellGradients {
  std::array<std::array<float, 4>, kPooledChannels> pixel;
  std::array<std::array<float, kPooledChannels + 1>, kCellChannels> cell;
};

// The first convolution, less its bias.
template <typename V, size_t kCount>
ONEPASS_INLINE V pixel_response(const std::array<float, 4>& weights,
                                const std::array<V, kCount>& cell, int pixel) {
  return cell[3 * pixel] * weights[0] + cell[3 * pixel + 1] * weights[1] +
         cell[3 * pixel + 2] * weights[2];
}

// One channel after the first convolution, the max pool and the ReLU.
template <typename V>
ONEPASS_INLINE V pooled_channel(const std::array<float, 4>& weights,
                                const std::array<V, kCellValues>& cell) {
  V largest = pixel_response(weights, cell, 0);
  ONEPASS_UNROLL
  for (int pixel = 1; pixel < kCellPixels; ++pixel) {
    largest = at_least(largest, pixel_response(weights, cell, pixel));
  }
  return at_least(largest + weights[3], 0.0F);
}

// One channel after the second convolution, before its ReLU.
template <typename V, size_t kCount>
ONEPASS_INLINE V cell_channel(const std::array<float, kCount>& weights,
                              const std::array<V, kPooledChannels>& pooled) {
  V sum = weights[kPooledChannels];
  ONEPASS_UNROLL
  for (int channel = 0; channel < kPooledChannels; ++channel) {
    sum = sum + pooled[channel] * weights[channel];
  }
  return sum;
}

}  // namespace onepass::isp
