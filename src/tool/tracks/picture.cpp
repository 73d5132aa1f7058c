#include "tool/tracks/picture.h"

#include <algorithm>
#include <array>
#include <opencv2/imgproc.hpp>

#include "onepass/calibration/look.h"

namespace onepass::tool {
namespace {

using Picture = cv::Mat_<float>;

cv::Mat one_channel(const cv::Mat& pixels) {
  if (pixels.channels() == 1) {
    return pixels;
  }
  cv::Mat grey;
  cv::cvtColor(pixels, grey, cv::COLOR_RGB2GRAY);
  return grey;
}

// Scales it so that a hundredth of it is above 1.
void stretch(Picture& picture) {
  constexpr size_t kSampleStep = 7;
  std::vector<float> values;
  for (size_t place = 0; place < picture.total(); place += kSampleStep) {
    values.push_back(picture[0][place]);
  }
  const auto bright = values.end() - 1 - std::ssize(values) / 100;
  std::ranges::nth_element(values, bright);
  picture *= 1 / std::max(*bright, 1e-12F);
}

// As a screen would show it, from 0 to 1.
Picture as_shown(const cv::Mat& grey) {
  constexpr double kBrightest = 1e12;
  Picture picture;
  grey.convertTo(picture, CV_32F, 1 / full_scale(grey.depth()));
  if (grey.depth() == CV_32F) {
    cv::patchNaNs(picture);
    cv::pow(cv::min(cv::max(picture, 0), kBrightest), 1 / calibration::kUsualGamma, picture);
    stretch(picture);
  }
  return picture;
}

// Reads only the pixels that it keeps.
Picture sampled(const cv::Mat& pixels, cv::Size size) {
  cv::Mat few;
  cv::resize(pixels, few, size, 0, 0, cv::INTER_NEAREST);
  return as_shown(one_channel(few));
}

// Not 0 where the picture is as dark as its corners, and joined to them. Empty unless all four are
// dark and alike.
cv::Mat surround_of(Picture picture) {
  constexpr float kLightest = 0.12F;
  constexpr float kTolerance = 0.015F;
  cv::medianBlur(picture.clone(), picture, 3);
  const std::array<cv::Point, 4> corners{
      {{0, 0}, {picture.cols - 1, 0}, {0, picture.rows - 1}, {picture.cols - 1, picture.rows - 1}}};
  std::array<float, 4> levels{};
  std::ranges::transform(corners, levels.begin(), [&](cv::Point at) { return picture(at); });
  const auto [darkest, lightest] = std::ranges::minmax(levels);
  if (lightest > kLightest || lightest - darkest > 2 * kTolerance) {
    return {};
  }
  cv::Mat mask = cv::Mat::zeros(picture.rows + 2, picture.cols + 2, CV_8U);
  for (const cv::Point corner : corners) {
    cv::floodFill(picture, mask, corner, 0, nullptr, kLightest, kTolerance,
                  4 | cv::FLOODFILL_FIXED_RANGE | cv::FLOODFILL_MASK_ONLY);
  }
  return mask({{1, 1}, picture.size()});
}

}  // namespace

Picture grey_picture(const Photo& photo, cv::Size size) {
  constexpr double kBrightest = 2;
  cv::Mat grey = one_channel(photo.pixels);
  // Halving is many times faster than shrinking by any other factor.
  while (grey.cols >= 2 * size.width && grey.cols % 2 == 0 && grey.rows % 2 == 0) {
    cv::resize(grey, grey, grey.size() / 2, 0, 0, cv::INTER_AREA);
  }
  cv::Mat resized;
  cv::resize(grey, resized, size, 0, 0, grey.cols > size.width ? cv::INTER_AREA : cv::INTER_LINEAR);
  Picture picture = as_shown(resized);
  stretch(picture);
  cv::min(picture, kBrightest, picture);
  return picture;
}

bool wraps_around(const Photo& photo) {
  constexpr int kRows = 256;
  const cv::Mat& pixels = photo.pixels;
  if (pixels.cols != 2 * pixels.rows || pixels.cols < 4) {
    return false;
  }
  cv::Mat columns;
  cv::hconcat(std::vector{pixels.col(pixels.cols - 2), pixels.col(pixels.cols - 1), pixels.col(0),
                          pixels.col(1), pixels.col(pixels.cols / 2)},
              columns);
  const Picture lines = sampled(columns, {columns.cols, kRows});
  const auto step = [&](int a, int b) { return cv::norm(lines.col(a), lines.col(b), cv::NORM_L1); };
  // A JPEG's blocks end at the seam, so it is a little rougher than the columns beside it.
  return step(1, 2) < 1.5 * (step(0, 1) + step(2, 3)) && step(1, 2) < step(2, 4) / 3;
}

ScenePatches::ScenePatches(const Photo& photo, int32_t index) : patches_(photo, index) {
  constexpr int kLongerSide = 200;
  constexpr double kRim = 4;
  constexpr double kLargestSurround = 0.65;
  const cv::Size full = size();
  const double shrink = std::max(full.width, full.height) / double{kLongerSide};
  const cv::Mat surround = surround_of(
      sampled(photo.pixels, {cvCeil(full.width / shrink), cvCeil(full.height / shrink)}));
  if (surround.empty()) {
    return;
  }
  cv::distanceTransform(surround == 0, clearance_, cv::DIST_L2, cv::DIST_MASK_5);
  // More than that is a night, or a bracket's darkest frame, and needs what little is lit.
  const bool has_rim = cv::mean(surround)[0] < kLargestSurround;
  clearance_ = (clearance_ - (has_rim ? kRim : -1)) * shrink;
  clearance_.setTo(0, surround);
}

bool ScenePatches::shows_scene(cv::Point2f centre, float radius) const {
  if (clearance_.empty()) {
    return true;
  }
  const cv::Size2f full = size();
  const cv::Size2f small = clearance_.size();
  const cv::Point at(cvFloor(centre.x * small.width / full.width),
                     cvFloor(centre.y * small.height / full.height));
  return cv::Rect({}, clearance_.size()).contains(at) && clearance_(at) >= radius;
}

std::optional<calibration::Observation> ScenePatches::at(cv::Point2f centre, float radius) const {
  return shows_scene(centre, radius) ? patches_.at(centre, radius) : std::nullopt;
}

}  // namespace onepass::tool
