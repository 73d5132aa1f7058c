#include "tool/look/sample.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <opencv2/imgproc.hpp>

#include "tool/files/photo.h"

namespace onepass::tool {

cv::Mat sample_of(const cv::Mat& pixels, int side) {
  const double scale = std::min(1.0, 1.0 * side / std::max(pixels.cols, pixels.rows));
  cv::Mat sample(cvCeil(scale * pixels.rows), cvCeil(scale * pixels.cols), pixels.type());
  const auto middle = [](int64_t step, int64_t steps, int64_t length) {
    return static_cast<int>((2 * step + 1) * length / (2 * steps));
  };
  for (int y = 0; y < sample.rows; ++y) {
    const int row = middle(y, sample.rows, pixels.rows);
    for (int x = 0; x < sample.cols; ++x) {
      std::memcpy(sample.ptr(y, x), pixels.ptr(row, middle(x, sample.cols, pixels.cols)),
                  pixels.elemSize());
    }
  }
  return sample;
}

Levels levels_of(const cv::Mat& sample, const ColorSpace& space) {
  cv::Mat levels;
  sample.convertTo(levels, CV_32F, 1 / full_scale(sample.depth()));
  if (sample.depth() == CV_32F) {
    for (float& light : cv::Mat_<float>(levels.reshape(1))) {
      light = srgb_encoded(std::max(light, 0.0F));
    }
  } else {
    space.to_model(levels);
  }
  if (levels.channels() == 1) {
    cv::cvtColor(levels, levels, cv::COLOR_GRAY2RGB);
  }
  return levels;
}

double mean_level(const Levels& levels) {
  double sum = 0;
  double count = 0;
  for (const cv::Vec3f& color : levels) {
    if (const float total = color[0] + color[1] + color[2]; std::isfinite(total)) {
      sum += total;
      count += 3;
    }
  }
  return sum / std::max(count, 1.0);
}

}  // namespace onepass::tool
