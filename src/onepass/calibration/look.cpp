#include "onepass/calibration/look.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "onepass/isp/pixel_math.h"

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

// The change of exposure that dims an even grey as much, on average, as the lens does.
float stops_of_vignetting(const Camera& camera) {
  constexpr int kSteps = 24;
  constexpr float kLeastShare = 1.0F / 8;  // a polynomial falls to 0 where nothing was measured
  const auto [width, height] = camera.size[0] > 0 ? camera.size : std::array<int64_t, 2>{3, 2};
  const isp::SensorMapping to_sensor(width, height);
  const isp::Falloff lens = isp::channel_constants(Look{camera, {}}.tables(), 0, 1).falloff;
  const auto along = [](int step, int64_t side) {
    return (static_cast<float>(step) + 0.5F) / kSteps * static_cast<float>(side);
  };
  float sum = 0;
  for (int place = 0; place < kSteps * kSteps; ++place) {
    const auto position = to_sensor(along(place % kSteps, width), along(place / kSteps, height));
    const float share = isp::VignettingStage<float>(lens, position).factor;
    sum += std::pow(std::max(share, kLeastShare), 1 / kUsualGamma);
  }
  return kUsualGamma * std::log2(sum / (kSteps * kSteps));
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

std::map<int64_t, Look> default_looks(const Calibration& calibration) {
  std::vector<float> of_camera(calibration.cameras.size());
  std::ranges::transform(calibration.cameras, of_camera.begin(), stops_of_vignetting);
  std::map<int64_t, std::vector<float>> estimates;
  for (const Image& image : calibration.images) {
    estimates[image.group].push_back(of_camera[image.camera]);
  }
  std::map<int64_t, Look> looks = average_looks(calibration);
  for (auto& [group, look] : looks) {
    if (group < std::ssize(calibration.look_stops)) {
      look.frame.exposure += calibration.look_stops[group];
    } else if (const std::vector<float>& stops = estimates[group]; stops.size() > 1) {
      look.frame.exposure +=
          std::reduce(stops.begin(), stops.end()) / static_cast<float>(stops.size());
    }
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
