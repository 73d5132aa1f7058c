#include "onepass/calibration/file_format.h"

#include <cmath>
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

int64_t read_group(const Field& field) {
  const double number = field.number();
  if (number < 0 || number >= kMaxImages || number != std::floor(number)) {
    refuse(field.label(), " is ", number, ", expected a whole number from 0 to ", kMaxImages - 1);
  }
  return static_cast<int64_t>(number);
}

}  // namespace

void check_image_count(int64_t images) {
  if (images > kMaxImages) {
    refuse("it has ", images, " images, which is over the limit of ", kMaxImages);
  }
}

void check_file_size(int64_t bytes) {
  if (bytes > kMaxFileBytes) {
    refuse("it is larger than the limit of ", kMaxFileBytes >> 20, " MiB");
  }
}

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
    field.has_only({"camera", "group", "exposure", "color"});
    const Field camera = field["camera"];
    if (!camera_places.contains(camera.text())) {
      refuse(camera.label(), " is \"", camera.text(), "\", which is not among the cameras");
    }
    Image& image = calibration.images.emplace_back(Image{name, camera_places[camera.text()]});
    field["exposure"].read(image.exposure);
    field["color"].read(image.color);
    image.group = field.has("group") ? read_group(field["group"]) : 0;
  }
  return calibration;
}

Value write_document(const Calibration& calibration) {
  using Object = Value::Object;
  check_image_count(std::ssize(calibration.images));
  Object cameras;
  for (const Camera& camera : calibration.cameras) {
    cameras.push_back(
        {camera.name,
         {Object{{"vignetting", to_value(camera.vignetting)}, {"crf", to_value(camera.crf)}}}});
  }
  Object images;
  for (const Image& image : calibration.images) {
    Object fields{{"camera", {calibration.cameras.at(image.camera).name}},
                  {"exposure", to_value(image.exposure)},
                  {"color", to_value(image.color)}};
    if (image.group != 0) {
      fields.push_back({"group", {image.group}});
    }
    images.push_back({image.name, {std::move(fields)}});
  }
  Value document{Object{{"format", {std::string(kFormat)}},
                        {"version", {int64_t{kFileVersion}}},
                        {"cameras", {std::move(cameras)}},
                        {"images", {std::move(images)}}}};
  read_document(document);
  return document;
}

}  // namespace onepass::calibration
