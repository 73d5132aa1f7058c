#include "tool/tracks/patches.h"

#include <algorithm>
#include <cmath>

#include "onepass/isp/image_constants.h"
#include "tool/look/sample.h"

namespace onepass::tool {
namespace {

// JPEG's ringing spreads a clipped value over the few levels below white.
constexpr float kClipped = 0.975F;
constexpr float kBlack = 0.02F;
constexpr float kSamplesAlongRadius = 8;

float value_at(const cv::Mat& image, int x, int y, int channel) {
  const int column = x * image.channels() + std::min(channel, image.channels() - 1);
  if (image.depth() == CV_8U) {
    return static_cast<float>(image.ptr<uint8_t>(y)[column]) / 255;
  }
  return image.depth() == CV_16U ? static_cast<float>(image.ptr<uint16_t>(y)[column]) / 65535
                                 : image.ptr<float>(y)[column];
}

// A fourth band, such as infrared, is often labelled as alpha. Then hardly any pixel is opaque, and
// only those at 0 are outside the picture.
float least_alpha_of(const cv::Mat& alpha) {
  constexpr int kSide = 64;
  constexpr double kFewOpaque = 0.1;
  if (alpha.empty()) {
    return 0;
  }
  const cv::Mat sample = sample_of(alpha, kSide);
  const int opaque = cv::countNonZero(sample >= kClipped * full_scale(alpha.depth()));
  return opaque < kFewOpaque * cv::countNonZero(sample) ? kSmallestNormal : kClipped;
}

}  // namespace

Patches::Patches(const Photo& photo, int32_t index)
    : photo_(&photo),
      index_(index),
      space_(ColorSpace::of(profile_of(photo))),
      least_alpha_(least_alpha_of(photo.alpha)) {}

float Patches::usual_radius() const {
  return std::max(3.0F, static_cast<float>(std::max(size().width, size().height)) / 350);
}

std::optional<calibration::Observation> Patches::at(cv::Point2f centre, float radius) const {
  const cv::Mat& pixels = photo_->pixels;
  const cv::Point2f reach(radius, radius);
  const cv::Rect2f frame({}, cv::Size2f(size()));
  if (!frame.contains(centre - reach) || !frame.contains(centre + reach)) {
    return std::nullopt;
  }
  const bool is_linear = pixels.depth() == CV_32F;
  const bool has_curves = !is_linear && !space_->has_srgb_curves();
  const cv::Point first(cvFloor(centre.x - radius), cvFloor(centre.y - radius));
  const cv::Point last(cvFloor(centre.x + radius), cvFloor(centre.y + radius));
  const int step = cvCeil(radius / kSamplesAlongRadius);
  double area = 0;
  cv::Vec3d sums;
  double squares = 0;
  for (int y = first.y; y <= last.y; y += step) {
    for (int x = first.x; x <= last.x; x += step) {
      // A soft rim lets the disc move by less than a pixel.
      const double distance = cv::norm(cv::Point2d(x + 0.5, y + 0.5) - cv::Point2d(centre));
      const double weight = std::min(1.0, (radius - distance) / step + 0.5);
      if (weight <= 0) {
        continue;
      }
      cv::Vec3d color(value_at(pixels, x, y, 0), value_at(pixels, x, y, 1),
                      value_at(pixels, x, y, 2));
      if ((!is_linear && std::max({color[0], color[1], color[2]}) >= kClipped) ||
          (!photo_->alpha.empty() && value_at(photo_->alpha, x, y, 0) < least_alpha_)) {
        return std::nullopt;
      }
      for (int c = 0; has_curves && c < 3; ++c) {
        color[c] = space_->to_model(static_cast<float>(color[c]), c);
      }
      area += weight;
      sums += weight * color;
      squares += weight * color.dot(color);
    }
  }
  const cv::Vec3f own = sums / area;
  const cv::Vec3f mean = is_linear ? space_->to_srgb() * own : space_->in_srgb(own);
  const auto texture =
      static_cast<float>(std::sqrt(std::abs(squares / area - sums.dot(sums) / (area * area)) / 3));
  const float least = is_linear ? 1e-12F : kBlack;
  if (!std::isfinite(texture) || std::ranges::min(mean.val) < least ||
      (!is_linear && std::ranges::max(mean.val) >= 1)) {
    return std::nullopt;
  }
  const auto position = isp::SensorMapping(pixels.cols, pixels.rows)(centre.x, centre.y);
  return calibration::Observation{index_, position, {mean[0], mean[1], mean[2]}, texture};
}

}  // namespace onepass::tool
