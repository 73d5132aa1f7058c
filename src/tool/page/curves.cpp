#include "tool/page/curves.h"

#include <algorithm>
#include <cmath>

#include "onepass/calibration/look.h"
#include "onepass/isp/image_constants.h"
#include "tool/develop.h"

namespace onepass::tool {
namespace {

constexpr int kSteps = 50;

float share_at(int step) { return static_cast<float>(step) / kSteps; }

}  // namespace

Curves vignetting_curves(const calibration::Camera& camera, int width, int height) {
  const calibration::Look look{camera, {}};
  const isp::SensorMapping to_sensor(width, height);
  const cv::Point2f centre(static_cast<float>(width) / 2, static_cast<float>(height) / 2);
  const auto light_at = [&](cv::Point2f place, int channel) {
    const isp::ChannelConstants lens = isp::channel_constants(look.tables(), 0, channel);
    return isp::VignettingStage<float>(lens.falloff, to_sensor(place.x, place.y)).factor;
  };
  const cv::Point2f darkest =
      std::ranges::min({cv::Point2f(), {2 * centre.x, 0}, {0, 2 * centre.y}, 2 * centre}, {},
                       [&](cv::Point2f corner) { return light_at(corner, 1); });
  Curves curves;
  for (int channel = 0; channel < 3; ++channel) {
    for (int step = 0; step <= kSteps; ++step) {
      curves[channel].push_back(light_at(centre + share_at(step) * (darkest - centre), channel));
    }
  }
  return curves;
}

Curves response_curves(const calibration::Camera& camera) {
  calibration::Look look;
  look.camera.crf = camera.crf;
  cv::Mat_<cv::Vec3f> ramp(1, kSteps + 1);
  for (int step = 0; step <= kSteps; ++step) {
    ramp(step) = cv::Vec3f::all(share_at(step));
  }
  Curves curves;
  for (const cv::Vec3f& value : cv::Mat_<cv::Vec3f>(photo_of(ramp, look))) {
    for (int channel = 0; channel < 3; ++channel) {
      curves[channel].push_back(value[channel]);
    }
  }
  return curves;
}

Cast cast_of(const calibration::Image& image) {
  constexpr float kGrey = 0.25F;  // no cast can clip it
  constexpr float kLeast = kGrey / 256;
  calibration::Look look = calibration::linear_look();
  look.frame.color = image.color;
  const auto seen = photo_of({1, 1, CV_32FC3, cv::Scalar::all(kGrey)}, look).at<cv::Vec3f>(0);
  const auto stops = [&](int channel) { return std::log2(std::max(seen[channel], kLeast)); };
  return {stops(0) - stops(1), stops(2) - stops(1)};
}

}  // namespace onepass::tool
