#include "onepass/calibration/ppisp_format.h"

#include <algorithm>
#include <array>

#include "onepass/isp/chromaticity.h"
#include "onepass/isp/image_constants.h"

namespace onepass::calibration {
namespace {

using Object = Value::Object;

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

Value write_vignetting(const Camera& camera) {
  Object channels;
  for (size_t c = 0; c < 3; ++c) {
    const auto [x, y, alpha1, alpha2, alpha3] = camera.vignetting[c];
    channels.push_back({kChannels[c],
                        {Object{{"optical_center", to_value(std::array{x, y})},
                                {"alphas", to_value(std::array{alpha1, alpha2, alpha3})}}}});
  }
  return {std::move(channels)};
}

Value write_crf(const Camera& camera) {
  Object channels;
  for (size_t c = 0; c < 3; ++c) {
    const auto& crf = camera.crf[c];
    Object raw;
    for (size_t value = 0; value < kRawNames.size(); ++value) {
      raw.push_back({kRawNames[value], to_value(crf[value])});
    }
    const Object effective{{"toe", to_value(isp::arm_exponent(crf[0]))},
                           {"shoulder", to_value(isp::arm_exponent(crf[1]))},
                           {"gamma", to_value(isp::gamma_exponent(crf[2]))},
                           {"center", to_value(isp::sigmoid(crf[3]))}};
    channels.push_back({kChannels[c], {Object{{"raw", {raw}}, {"effective", {effective}}}}});
  }
  return {std::move(channels)};
}

Value write_offsets(const Image& image) {
  Object points;
  for (size_t point = 0; point < kPoints.size(); ++point) {
    const isp::OffsetMatrix to_offset = isp::offset_matrix(static_cast<int>(point));
    points.push_back(
        {kPoints[point], to_value(to_offset(image.color[2 * point], image.color[2 * point + 1]))});
  }
  return {std::move(points)};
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

Value write_ppisp_document(const Calibration& calibration, const std::string& ppisp_version) {
  Value::List counts(calibration.cameras.size(), {int64_t{0}});
  Value::List exposures;
  Value::List colors;
  for (const Image& image : calibration.images) {
    ++std::get<int64_t>(counts.at(image.camera).content);
    exposures.push_back(to_value(image.exposure));
    colors.push_back(write_offsets(image));
  }
  Object vignetting;
  Object crf;
  for (const Camera& camera : calibration.cameras) {
    vignetting.push_back({camera.name, write_vignetting(camera)});
    crf.push_back({camera.name, write_crf(camera)});
  }
  return {Object{{"ppisp_version", {ppisp_version}},
                 {"frames_per_camera", {counts}},
                 {"exposure", {Object{{"per_frame", {exposures}}}}},
                 {"vignetting", {Object{{"by_camera", {vignetting}}}}},
                 {"color", {Object{{"per_frame", {colors}}}}},
                 {"crf", {Object{{"by_camera", {crf}}}}}}};
}

}  // namespace onepass::calibration
