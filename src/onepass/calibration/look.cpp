#include "onepass/calibration/look.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace onepass::calibration {
namespace {

bool is_linear(const Camera& camera) { return camera.crf == linear_look().camera.crf; }

}  // namespace

std::array<float, isp::kCrfValues> plain_response(float exponent) {
  const auto before_softplus = [](double value) {
    return static_cast<float>(std::log(std::expm1(value)));
  };
  return {before_softplus(1 - 0.3), before_softplus(1 - 0.3), before_softplus(exponent - 0.1), 0};
}

Look look_of(const Calibration& calibration, const Image& image) {
  return {calibration.cameras.at(image.camera), image};
}

Look linear_look() {
  Look look;
  look.camera.crf.fill(plain_response(1));
  return look;
}

Look average_look(const Calibration& calibration) {
  const auto share = 1 / static_cast<float>(calibration.images.size());
  Image mean;
  std::vector<int64_t> photos(calibration.cameras.size());
  for (const Image& image : calibration.images) {
    mean.exposure += share * image.exposure;
    for (int value = 0; value < isp::kColorValues; ++value) {
      mean.color[value] += share * image.color[value];
    }
    photos[image.camera] += is_linear(calibration.cameras[image.camera]) ? 0 : 1;
  }
  mean.camera = std::ranges::max_element(photos) - photos.begin();
  return look_of(calibration, mean);
}

Look shared_look(const Look& own, Look wanted) {
  if (is_linear(own.camera) || is_linear(wanted.camera)) {
    wanted.camera = own.camera;
  }
  return wanted;
}

}  // namespace onepass::calibration
