#include "onepass/calibration/file_format.h"

#include <unordered_map>

#include "onepass/calibration/ppisp_format.h"

namespace onepass::calibration {
namespace {

constexpr const char* kFormat = "onepass-calibration";

// Before anything else, since a newer file may differ in any way.
void check_version(const Field& file) {
  if (file["format"].text() != kFormat) {
    refuse("format is \"", file["format"].text(), "\", expected \"", kFormat, "\"");
  }
  const double version = file["version"].number();
  if (version != kFileVersion) {
    refuse(
        "version is ", version, ", expected ", kFileVersion,
        version > kFileVersion ? "; a newer onepass wrote this file, so upgrade to read it" : "");
  }
}

}  // namespace

Calibration read_document(const Value& document) {
  const Field file(document);
  if (file.has("ppisp_version") && !file.has("format")) {
    return read_ppisp_document(file);
  }
  check_version(file);
  file.has_only({"format", "version", "cameras", "images"});

  Calibration calibration;
  std::unordered_map<std::string, int64_t> camera_places;
  for (const auto& [name, field] : file["cameras"].entries()) {
    field.has_only({"vignetting", "crf"});
    camera_places.emplace(name, std::ssize(calibration.cameras));
    Camera& camera = calibration.cameras.emplace_back(Camera{name});
    field["vignetting"].read(camera.vignetting);
    field["crf"].read(camera.crf);
  }
  for (const auto& [name, field] : file["images"].entries()) {
    field.has_only({"camera", "exposure", "color"});
    const Field camera = field["camera"];
    if (!camera_places.contains(camera.text())) {
      refuse(camera.label(), " is \"", camera.text(), "\", which is not among the cameras");
    }
    Image& image = calibration.images.emplace_back(Image{name, camera_places[camera.text()]});
    field["exposure"].read(image.exposure);
    field["color"].read(image.color);
  }
  return calibration;
}

Value write_document(const Calibration& calibration) {
  using Object = Value::Object;
  Object cameras;
  for (const Camera& camera : calibration.cameras) {
    cameras.push_back(
        {camera.name,
         {Object{{"vignetting", to_value(camera.vignetting)}, {"crf", to_value(camera.crf)}}}});
  }
  Object images;
  for (const Image& image : calibration.images) {
    images.push_back({image.name,
                      {Object{{"camera", {calibration.cameras.at(image.camera).name}},
                              {"exposure", to_value(image.exposure)},
                              {"color", to_value(image.color)}}}});
  }
  Value document{Object{{"format", {std::string(kFormat)}},
                        {"version", {int64_t{kFileVersion}}},
                        {"cameras", {std::move(cameras)}},
                        {"images", {std::move(images)}}}};
  read_document(document);
  return document;
}

}  // namespace onepass::calibration
