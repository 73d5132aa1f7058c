#include "tool/tracks/gradients.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <opencv2/core/hal/hal.hpp>

namespace onepass::tool {
namespace {

// The gradients at a square lattice of places around a blob, along the lattice's own axes.
template <int kSide>
struct Gradients {
  // `step` leads from one place to the next in a row.
  Gradients(const ScaleSpace& space, const Blob& blob, cv::Point2f step) {
    const auto& [picture, stretch] = space.level_of(blob);
    const cv::Point2f along = step / stretch;
    const cv::Point2f down(-along.y, along.x);
    const cv::Point2f first = blob.place / stretch - (kSide + 1) / 2.0F * (along + down);
    // Just short of the last pixel, so that there is always another to blend with.
    const cv::Point2f last = cv::Point2f(cv::Point(picture.size())) - cv::Point2f(1.01F, 1.01F);
    float values[kSide + 2][kSide + 2];
    for (int row = 0; row < kSide + 2; ++row) {
      cv::Point2f place = first + row * down;
      for (float& value : values[row]) {
        const cv::Point2f inside(std::clamp(place.x, 0.0F, last.x),
                                 std::clamp(place.y, 0.0F, last.y));
        const cv::Point corner(static_cast<int>(inside.x), static_cast<int>(inside.y));
        const cv::Point2f share = inside - cv::Point2f(corner);
        const float* upper = picture[corner.y] + corner.x;
        const float* lower = upper + picture.cols;
        const float top = upper[0] + share.x * (upper[1] - upper[0]);
        value = top + share.y * (lower[0] + share.x * (lower[1] - lower[0]) - top);
        place += along;
      }
    }
    for (int row = 0; row < kSide; ++row) {
      for (int column = 0; column < kSide; ++column) {
        x(row, column) = values[row + 1][column + 2] - values[row + 1][column];
        y(row, column) = values[row + 2][column + 1] - values[row][column + 1];
      }
    }
    cv::hal::magnitude32f(x.val, y.val, length.val, kSide * kSide);
    cv::hal::fastAtan32f(y.val, x.val, degrees.val, kSide * kSide, true);
  }

  cv::Matx<float, kSide, kSide> x, y, length, degrees;
};

// A Gaussian's weight at each of kSide places, which are 1 apart.
template <int kSide>
std::array<float, kSide> window(float deviation) {
  std::array<float, kSide> weights{};
  for (int place = 0; place < kSide; ++place) {
    const float offset = (static_cast<float>(place) - (kSide - 1) / 2.0F) / deviation;
    weights[place] = std::exp(-offset * offset / 2);
  }
  return weights;
}

// Shares `weight` between the two nearest of the directions.
template <size_t kBins>
void add_direction(std::array<float, kBins>& bins, float degrees, float weight) {
  const float place = degrees * (kBins / 360.0F);
  const auto bin = static_cast<unsigned>(place);
  const float share = place - static_cast<float>(bin);
  bins[bin % kBins] += weight * (1 - share);
  bins[(bin + 1) % kBins] += weight * share;
}

constexpr int kCells = 4;
constexpr int kDirections = 8;
constexpr int kSamples = 16;

using Histogram = std::array<float, kDirections>;

// How much each row or column of samples counts in each row or column of cells.
cv::Matx<float, kSamples, kCells> cell_weights() {
  const auto weights = window<kSamples>(kSamples / 2.0F);
  cv::Matx<float, kSamples, kCells> shares;
  for (int sample = 0; sample < kSamples; ++sample) {
    const float place = (static_cast<float>(sample) + 0.5F) * kCells / kSamples - 0.5F;
    for (int cell = 0; cell < kCells; ++cell) {
      shares(sample, cell) =
          weights[sample] * std::max(0.0F, 1 - std::abs(place - static_cast<float>(cell)));
    }
  }
  return shares;
}

}  // namespace

cv::Point2f axis_of(const ScaleSpace& space, const Blob& blob) {
  constexpr int kSide = 11;
  constexpr float kSpacing = 0.8F;  // in units of the blob's scale
  constexpr size_t kBins = 32;
  static const auto weights = window<kSide>(1.8F / kSpacing);
  const Gradients<kSide> gradients(space, blob, {kSpacing * blob.scale, 0});
  std::array<float, kBins> bins{};
  for (int row = 0; row < kSide; ++row) {
    for (int column = 0; column < kSide; ++column) {
      add_direction(bins, gradients.degrees(row, column),
                    weights[row] * weights[column] * gradients.length(row, column));
    }
  }
  for (int pass = 0; pass < 3; ++pass) {
    const auto rough = bins;
    for (size_t bin = 0; bin < kBins; ++bin) {
      bins[bin] = rough[(bin + kBins - 1) % kBins] + 2 * rough[bin] + rough[(bin + 1) % kBins];
    }
  }
  const auto peak = static_cast<size_t>(std::ranges::max_element(bins) - bins.begin());
  const float before = bins[peak] - bins[(peak + kBins - 1) % kBins];
  const float after = bins[peak] - bins[(peak + 1) % kBins];
  const float shift = before + after > 0 ? (before - after) / (2 * (before + after)) : 0;
  const float angle = (static_cast<float>(peak) + shift) * 2 * std::numbers::pi_v<float> / kBins;
  return blob.scale * cv::Point2f(std::cos(angle), std::sin(angle));
}

Descriptor descriptor_of(const ScaleSpace& space, const Blob& blob, cv::Point2f axis) {
  constexpr float kWidth = 13;  // in units of the blob's scale
  // The roots' squares add up to 1, and few are more than a quarter.
  constexpr float kLevelsPerUnit = 4 * kLargestValue;
  static const auto shares = cell_weights();
  const Gradients<kSamples> gradients(space, blob, kWidth / kSamples * axis);
  std::array<float, kDescriptorValues> sums{};
  constexpr int kPerRow = kCells * kDirections;
  for (int row = 0; row < kSamples; ++row) {
    std::array<Histogram, kSamples> samples{};
    for (int column = 0; column < kSamples; ++column) {
      add_direction(samples[column], gradients.degrees(row, column), gradients.length(row, column));
    }
    std::array<float, kPerRow> cells{};
    for (int column = 0; column < kSamples; ++column) {
      for (int cell = 0; cell < kCells; ++cell) {
        for (int direction = 0; direction < kDirections; ++direction) {
          cells[cell * kDirections + direction] +=
              shares(column, cell) * samples[column][direction];
        }
      }
    }
    for (int cell = 0; cell < kCells; ++cell) {
      for (int value = 0; value < kPerRow; ++value) {
        sums[cell * kPerRow + value] += shares(row, cell) * cells[value];
      }
    }
  }
  const float total = std::accumulate(sums.begin(), sums.end(), 1e-20F);
  cv::hal::sqrt32f(sums.data(), sums.data(), kDescriptorValues);
  const float scale = kLevelsPerUnit / std::sqrt(total);
  DescriptorValues values{};
  std::ranges::transform(sums, values.begin(), [&](float root) {
    return static_cast<uint8_t>(std::min(cvRound(scale * root), kLargestValue));
  });
  return packed(values);
}

}  // namespace onepass::tool
