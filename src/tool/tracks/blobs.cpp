#include "tool/tracks/blobs.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <opencv2/imgproc.hpp>
#include <optional>
#include <span>

namespace onepass::tool {
namespace {

constexpr float kFirstScale = 1.3F;
constexpr float kOwnBlur = 0.5F;
constexpr int kBorder = 4;
constexpr int kShortestSide = 4 * kBorder;
// Low enough for a bare field. Where there is more to see, stronger blobs crowd these out.
constexpr float kLeastContrast = 0.002F;

using Picture = cv::Mat_<float>;
// The differences of Gaussians below, at and above one scale.
using Layers = std::span<const Picture, 3>;

void blur(const Picture& picture, float from, float to, Picture& result) {
  const double deviation = std::sqrt(to * to - from * from);
  const int side = 2 * cvCeil(2.7 * deviation) + 1;
  cv::GaussianBlur(picture, result, {side, side}, deviation, deviation, cv::BORDER_REPLICATE);
}

void take_every_other_pixel(const Picture& picture, Picture& result) {
  result.create(picture.rows / 2, picture.cols / 2);
  for (int y = 0; y < result.rows; ++y) {
    for (int x = 0; x < result.cols; ++x) {
      result(y, x) = picture(2 * y, 2 * x);
    }
  }
}

// Marks what is above or below its eight neighbours. With no branches, it is vectorised.
void mark_peaks(const Picture& layer, int y, std::span<uint8_t> marks) {
  const float* above = layer[y - 1];
  const float* row = layer[y];
  const float* below = layer[y + 1];
  const int end = layer.cols - kBorder;
  for (int x = kBorder; x < end; ++x) {
    float most = kLeastContrast;
    float least = -kLeastContrast;
    for (const float other : {above[x - 1], above[x], above[x + 1], row[x - 1], row[x + 1],
                              below[x - 1], below[x], below[x + 1]}) {
      most = other > most ? other : most;
      least = other < least ? other : least;
    }
    marks[x] =
        static_cast<uint8_t>(static_cast<int>(row[x] > most) | static_cast<int>(row[x] < least));
  }
}

bool outdoes(const Picture& layer, int x, int y, float value) {
  bool is_beyond = true;
  for (int row = y - 1; row <= y + 1; ++row) {
    for (int column = x - 1; column <= x + 1; ++column) {
      is_beyond &= (value - layer(row, column)) * value > 0;
    }
  }
  return is_beyond;
}

// Between the pixels and the layers, with its scale counted in layers from the middle one. An edge
// gives nothing, since its place along itself is unsure.
std::optional<Blob> blob_at(Layers layers, int x, int y) {
  constexpr float kLongestShape = 10;
  const Picture& own = layers[1];
  const float value = own(y, x);
  if (!outdoes(layers[0], x, y, value) || !outdoes(layers[2], x, y, value)) {
    return std::nullopt;
  }
  const float xx = own(y, x + 1) + own(y, x - 1) - 2 * value;
  const float yy = own(y + 1, x) + own(y - 1, x) - 2 * value;
  const float xy =
      (own(y + 1, x + 1) - own(y + 1, x - 1) - own(y - 1, x + 1) + own(y - 1, x - 1)) / 4;
  const float determinant = xx * yy - xy * xy;
  if ((xx + yy) * (xx + yy) * kLongestShape >=
      (kLongestShape + 1) * (kLongestShape + 1) * determinant) {
    return std::nullopt;
  }
  const cv::Point2f slope((own(y, x + 1) - own(y, x - 1)) / 2, (own(y + 1, x) - own(y - 1, x)) / 2);
  const cv::Point2f shift((xy * slope.y - yy * slope.x) / determinant,
                          (xy * slope.x - xx * slope.y) / determinant);
  if (shift.dot(shift) > 1) {
    return std::nullopt;
  }
  const float finer = layers[0](y, x) - value;
  const float coarser = layers[2](y, x) - value;
  return Blob{cv::Point2f(cv::Point(x, y)) + shift, (finer - coarser) / (2 * (finer + coarser)),
              std::abs(value), 0};
}

std::vector<Blob> blobs_in(Layers layers) {
  std::vector<Blob> blobs;
  std::vector<uint8_t> marks(layers[1].cols);
  for (int y = kBorder; y < layers[1].rows - kBorder; ++y) {
    mark_peaks(layers[1], y, marks);
    for (auto mark = std::ranges::find(marks, 1); mark != marks.end();
         mark = std::find(mark + 1, marks.end(), 1)) {
      if (const auto blob = blob_at(layers, static_cast<int>(mark - marks.begin()), y)) {
        blobs.push_back(*blob);
      }
    }
  }
  return blobs;
}

}  // namespace

float ScaleSpace::scale_at(float layer) {
  return kFirstScale * std::exp2(layer / kLevelsPerOctave);
}

std::vector<Blob> ScaleSpace::find_blobs(const Picture& picture) {
  std::vector<Blob> blobs;
  levels_.clear();
  for (size_t octave = 0; std::min(picture.rows, picture.cols) >> octave >= kShortestSide;
       ++octave) {
    octaves_.resize(std::max(octaves_.size(), octave + 1));
    auto& [gaussians, differences] = octaves_[octave];
    if (octave == 0) {
      blur(picture, kOwnBlur, kFirstScale, gaussians[0]);
    } else {
      take_every_other_pixel(octaves_[octave - 1].gaussians[kLevelsPerOctave], gaussians[0]);
    }
    for (size_t layer = 0; layer < differences.size(); ++layer) {
      const auto height = static_cast<float>(layer);
      blur(gaussians[layer], scale_at(height), scale_at(height + 1), gaussians[layer + 1]);
      cv::subtract(gaussians[layer + 1], gaussians[layer], differences[layer]);
    }
    const auto step = static_cast<float>(1 << octave);
    for (int layer = 1; layer <= kLevelsPerOctave; ++layer) {
      for (const Blob& blob : blobs_in(Layers(&differences[layer - 1], 3))) {
        blobs.push_back({step * blob.place, step * scale_at(static_cast<float>(layer) + blob.scale),
                         blob.contrast, static_cast<int>(levels_.size())});
      }
      levels_.push_back({gaussians[layer], step});
    }
  }
  return blobs;
}

}  // namespace onepass::tool
