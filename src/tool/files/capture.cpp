#include "tool/files/capture.h"

#include <exiv2/xmp_exiv2.hpp>

#include "tool/files/exiv2_lock.h"
#include "tool/files/metadata.h"

namespace onepass::tool {
namespace {

// By Google's photo sphere tags, which 360-degree cameras and stitchers write.
bool names_a_panorama(const std::string& packet) {
  if (packet.find("ProjectionType") == std::string::npos) {
    return false;
  }
  const Exiv2Lock lock;
  Exiv2::XmpData xmp;
  try {
    Exiv2::XmpParser::decode(xmp, packet.substr(0, packet.find_last_of('>') + 1));
    const auto tag = xmp.findKey(Exiv2::XmpKey("Xmp.GPano.ProjectionType"));
    return tag != xmp.end() &&
           (tag->toString() == "equirectangular" || tag->toString() == "cylindrical");
  } catch (const std::exception&) {
    return false;  // a damaged packet says nothing
  }
}

}  // namespace

Capture capture_of(const Metadata& metadata) {
  const std::string make = exif_text(metadata, "Make");
  const std::string model = exif_text(metadata, "Model");
  std::optional<float> focal_length = number_within(metadata, "FocalLength", 0.1F, 1e5F);
  if (focal_length) {
    *focal_length *= number_within(metadata, "DigitalZoomRatio", 1, 1000).value_or(1);
  }
  return {.body = model.starts_with(make) ? model : make + (model.empty() ? "" : " ") + model,
          .serial_number = exif_text(metadata, "BodySerialNumber"),
          .lens = exif_text(metadata, "LensModel"),
          .focal_length = focal_length,
          .is_panorama = names_a_panorama(metadata.xmp)};
}

}  // namespace onepass::tool
