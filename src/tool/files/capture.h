// What a photo's metadata says of the camera that took it.
#pragma once

#include <string>

namespace onepass::tool {

struct Metadata;

struct Capture {
  // Make, model, lens and focal length, as far as EXIF has them.
  std::string camera;
};

Capture capture_of(const Metadata& metadata);

}  // namespace onepass::tool
