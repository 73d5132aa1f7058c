#include "tool/files/capture.h"

#include <sstream>

#include "tool/files/metadata.h"

namespace onepass::tool {

Capture capture_of(const Metadata& metadata) {
  std::ostringstream focal_length;
  if (const auto millimetres = number_within(metadata, "FocalLength", 0.1F, 1e5F)) {
    focal_length << *millimetres << "mm";
  }
  const std::string make = exif_text(metadata, "Make");
  const std::string model = exif_text(metadata, "Model");
  std::string camera = model.starts_with(make) ? "" : make;
  for (const std::string& part : {model, exif_text(metadata, "LensModel"), focal_length.str()}) {
    camera += (camera.empty() || part.empty() ? "" : " ") + part;
  }
  return {camera};
}

}  // namespace onepass::tool
