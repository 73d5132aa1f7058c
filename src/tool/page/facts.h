// What the page says of a run, and which photos it asks the user to look at.
#pragma once

#include <string>
#include <vector>

#include "tool/fitting.h"
#include "tool/look/correction.h"

namespace onepass::tool {

struct ShownPhoto {
  const Input* input = nullptr;
  std::string before, after;  // thumbnails, as text
  Outcome outcome;
};

struct Run {
  std::string title;
  bool is_preview;
  std::string summary;  // as --json prints it
  const calibration::Calibration* calibration;
  const FittedPhotos* fitted;  // or null
  std::vector<ShownPhoto> photos;
};

std::string facts_as_json(Run run);

}  // namespace onepass::tool
