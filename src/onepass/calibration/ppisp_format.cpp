#include "onepass/calibration/ppisp_format.h"

#include <algorithm>
#include <array>

#include "onepass/isp/chromaticity.h"
#include "onepass/isp/image_constants.h"

namespace onepass::calibration {
namespace {

constexpr std::array kChannels{"red", "green", "blue"};
constexpr std::array kPoints{"blue", "red", "green", "neutral"};
constexpr std::array kRawNames{"toe_raw", "shoulder_raw", "gamma_raw", "center_raw"};

Camera read_camera(const std::string& name, const Field& vignetting, const Field& crf) {
  Camera camera{name};
  for (size_t c = 0; c < 3; ++c) {
    std::array<float, 2> centre{};
    std::array<float, 3> alphas{};
    vignetting[kChannels[c]]["optical_center"].read(centre);
    vignetting[kChannels[c]]["alphas"].read(alphas);
    camera.vignetting[c] = {centre[0], centre[1], alphas[0], alphas[1], alphas[2]};
    for (size_t value = 0; value < kRawNames.size(); ++value) {
      crf[kChannels[c]]["raw"][kRawNames[value]].read(camera.crf[c][value]);
    }
  }
  return camera;
}

Image read_frame(const Field& exposure, const Field& offsets) {
  Image image;
  exposure.read(image.exposure);
  for (size_t point = 0; point < kPoints.size(); ++point) {
    std::array<float, 2> offset{};
    offsets[kPoints[point]].read(offset);
    const auto [p, q, r] = isp::offset_matrix(static_cast<int>(point));
    const float determinant = p * r - q * q;
    image.color[2 * point] = (r * offset[0] - q * offset[1]) / determinant;
    image.color[2 * point + 1] = (p * offset[1] - q * offset[0]) / determinant;
  }
  return image;
}

Json write_vignetting(const Camera& camera) {
  Json channels;
  for (size_t c = 0; c < 3; ++c) {
    const auto [x, y, alpha1, alpha2, alpha3] = camera.vignetting[c];
    channels[kChannels[c]] = {{"optical_center", json_of(std::array{x, y})},
                              {"alphas", json_of(std::array{alpha1, alpha2, alpha3})}};
  }
  return channels;
}

Json write_crf(const Camera& camera) {
  Json channels;
  for (size_t c = 0; c < 3; ++c) {
    const auto& crf = camera.crf[c];
    Json& channel = channels[kChannels[c]];
    for (size_t value = 0; value < kRawNames.size(); ++value) {
      channel["raw"][kRawNames[value]] = json_of(crf[value]);
    }
    channel["effective"] = {{"toe", json_of(isp::arm_exponent(crf[0]))},
                            {"shoulder", json_of(isp::arm_exponent(crf[1]))},
                            {"gamma", json_of(isp::gamma_exponent(crf[2]))},
                            {"center", json_of(isp::sigmoid(crf[3]))}};
  }
  return channels;
}

Json write_offsets(const Image& image) {
  Json points = empty_object(kPoints.size());
  for (size_t point = 0; point < kPoints.size(); ++point) {
    const isp::OffsetMatrix to_offset = isp::offset_matrix(static_cast<int>(point));
    points[kPoints[point]] = json_of(to_offset(image.color[2 * point], image.color[2 * point + 1]));
  }
  return points;
}

}  // namespace

Calibration read_ppisp_document(const Field& file) {
  Calibration calibration;
  calibration.names_images = false;
  const Field curves = file["crf"]["by_camera"];
  for (const auto& [name, vignetting] : file["vignetting"]["by_camera"].entries()) {
    calibration.cameras.push_back(read_camera(name, vignetting, curves[name]));
  }
  const std::vector<Field> exposures = file["exposure"]["per_frame"].items();
  const std::vector<Field> colors = file["color"]["per_frame"].items();
  if (colors.size() != exposures.size()) {
    refuse("color.per_frame has ", colors.size(), " items, expected ", exposures.size(),
           " like exposure.per_frame");
  }
  std::ranges::transform(exposures, colors, std::back_inserter(calibration.images), read_frame);
  return calibration;
}

Json write_ppisp_document(const Calibration& calibration, const std::string& ppisp_version) {
  std::vector<int64_t> counts(calibration.cameras.size());
  Json::array_t exposures;
  Json::array_t colors;
  for (const Image& image : calibration.images) {
    ++counts.at(image.camera);
    exposures.push_back(json_of(image.exposure));
    colors.push_back(write_offsets(image));
  }
  Json vignetting = empty_object(calibration.cameras.size());
  Json crf = empty_object(calibration.cameras.size());
  for (const Camera& camera : calibration.cameras) {
    append(vignetting, camera.name, write_vignetting(camera));
    append(crf, camera.name, write_crf(camera));
  }
  Json document = empty_object(6);
  document["ppisp_version"] = ppisp_version;
  document["frames_per_camera"] = counts;
  document["exposure"]["per_frame"] = std::move(exposures);
  document["vignetting"]["by_camera"] = std::move(vignetting);
  document["color"]["per_frame"] = std::move(colors);
  document["crf"]["by_camera"] = std::move(crf);
  return document;
}

}  // namespace onepass::calibration
