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

  std::string report;
  bool writes_report = true;

  std::string frame, camera;
  std::optional<Format> format;

  std::optional<int> lut_size;
  float lut_gamma = 2.2F;
  std::optional<cv::Size> resolution;
};

}  // namespace onepass::tool
