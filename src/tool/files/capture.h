// What a photo's metadata says of the camera that took it.
#pragma once

#include <optional>
#include <string>

namespace onepass::tool {

struct Metadata;

// Text that EXIF lacks is empty.
struct Capture {
  std::string body;  // make and model
  std::string serial_number, lens;
  std::optional<float> focal_length;  // in millimetres, times any digital zoom
  bool is_panorama = false;           // stitched, so that no one lens made its frame
};

Capture capture_of(const Metadata& metadata);

}  // namespace onepass::tool
