#include "tool/look/black.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace onepass::tool {
namespace {

constexpr float kLevel = 1.0F / 255;
// Up to here, a byte's hue is its codec's and its sensor's.
constexpr float kNoiseOfBytes = 8 * kLevel;
constexpr float kNoiseOfWords = 1 * kLevel;
constexpr float kBrightestSurround = 24 * kLevel;
constexpr float kFlat = 3 * kLevel;

float strongest(const cv::Vec3f& color) { return std::ranges::max(color.val); }

// The sample's strongest channels, as seen from one of its corners.
class Corner {
 public:
  Corner(const Levels& levels, int number) : levels_(&levels), number_(number) {
    constexpr int kCornersAlongSide = 32;
    const int side = std::max(1, std::min(levels.cols, levels.rows) / kCornersAlongSide);
    for (int place = 0; place < side * side; ++place) {
      const float value = at(place % side, place / side);
      mean += value / static_cast<float>(side * side);
      most = std::max(most, value);
    }
  }

  // Whether the way to the centre stays flat and then passes `lit` at once. The dark corner of an
  // ordinary photo brightens gradually.
  [[nodiscard]] bool ends_sharply(float lit) const {
    const int steps = std::min(levels_->cols, levels_->rows) / 2;
    const int edge_steps = std::max(2, steps / 10);
    int flat_until = 0;
    for (int step = 0; step < steps && step <= flat_until + edge_steps; ++step) {
      const float value =
          at(step * levels_->cols / (2 * steps), step * levels_->rows / (2 * steps));
      if (value > lit) {
        return true;
      }
      flat_until = value <= most + kFlat ? step : flat_until;
    }
    return false;
  }

  float mean = 0, most = 0;

 private:
  [[nodiscard]] float at(int x, int y) const {
    return strongest((*levels_)(number_ / 2 == 0 ? y : levels_->rows - 1 - y,
                                number_ % 2 == 0 ? x : levels_->cols - 1 - x));
  }

  const Levels* levels_;
  int number_;
};

isp::Position<float> farthest_above(const Levels& levels, float lit) {
  const isp::SensorMapping to_sensor(levels.cols, levels.rows);
  const auto distance = [](const isp::Position<float>& to) {
    return to[0] * to[0] + to[1] * to[1];
  };
  isp::Position<float> farthest{};
  for (int y = 0; y < levels.rows; ++y) {
    for (int x = 0; x < levels.cols; ++x) {
      const auto position = to_sensor(static_cast<float>(x) + 0.5F, static_cast<float>(y) + 0.5F);
      if (strongest(levels(y, x)) > lit && distance(position) > distance(farthest)) {
        farthest = position;
      }
    }
  }
  return farthest;
}

}  // namespace

Black black_of(const Levels& levels, int depth) {
  Black black{{.noise = depth == CV_8U ? kNoiseOfBytes : kNoiseOfWords}, std::nullopt};
  const std::array<Corner, 4> corners{{{levels, 0}, {levels, 1}, {levels, 2}, {levels, 3}}};
  const auto [darkest, lightest] = std::ranges::minmax(corners, {}, &Corner::mean);
  const float most = std::ranges::max(corners, {}, &Corner::most).most;
  if (lightest.mean - darkest.mean > kFlat || most > kBrightestSurround) {
    return black;
  }
  // Four corners that are equally black show the noise, whatever the depth.
  if (lightest.mean <= kNoiseOfBytes) {
    black.level.noise = std::max(black.level.noise, std::min(most + kLevel, kNoiseOfBytes));
  }
  const float lit = 2 * most + kNoiseOfBytes;
  if (std::ranges::any_of(corners,
                          [&](const Corner& corner) { return corner.ends_sharply(lit); })) {
    black.level.surround = most;
    black.rim = farthest_above(levels, lit);
  }
  return black;
}

}  // namespace onepass::tool
