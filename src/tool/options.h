// What the command line asks for. main.cpp describes each; an empty string was not given.
#pragma once

#include <optional>
#include <string>

#include "tool/files/photo.h"

namespace onepass::tool {

struct Options {
  std::string photos, output, calibration;
  bool force = false;
  double fps = 2;

  std::string colmap, reference;
  bool is_tripod = false;

  std::string frame, camera;
  std::optional<Format> format;

  int lut_size = 65;
  float lut_gamma = 1;
  cv::Size resolution{1920, 1080};
};

}  // namespace onepass::tool
