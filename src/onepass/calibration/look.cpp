#include "onepass/calibration/look.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace onepass::calibration {
namespace {

bool is_linear(const Camera& camera) { return camera.crf == linear_look().camera.crf; }

Look average_look(const Calibration& calibration, const std::vector<const Image*>& images) {
  const auto share = 1 / static_cast<float>(images.size());
  Image mean;
  std::map<int64_t, int64_t> photos;
  for (const Image* image : images) {
    mean.exposure += share * image->exposure;
    for (int value = 0; value < isp::kColorValues; ++value) {
      mean.color[value] += share * image->color[value];
    }
    photos[image->camera] += is_linear(calibration.cameras[image->camera]) ? 0 : 1;
  }
  mean.camera =
      std::ranges::max_element(photos, {}, [](const auto& entry) { return entry.second; })->first;
  return look_of(calibration, mean);
}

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

std::map<int64_t, Look> average_looks(const Calibration& calibration) {
  std::map<int64_t, std::vector<const Image*>> groups;
  for (const Image& image : calibration.images) {
    groups[image.group].push_back(&image);
  }
  std::map<int64_t, Look> looks;
  for (const auto& [group, images] : groups) {
    looks.emplace(group, average_look(calibration, images));
  }
  return looks;
}

Look shared_look(const Look& own, Look wanted) {
  if (is_linear(own.camera) || is_linear(wanted.camera)) {
    wanted.camera = own.camera;
  }
  return wanted;
}

}  // namespace onepass::calibration
