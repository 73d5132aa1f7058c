// A look as other programs can apply it: multiply by the vignetting image, then look up the table.
// Both take radiance raised to the power 1 / gamma.
#pragma once

#include <string>

#include "onepass/calibration/look.h"
#include "tool/files/photo.h"

namespace onepass::tool {

// Every table has this line, by which the tool knows its own.
inline constexpr std::string_view kCubeComment = "# Input: radiance times vignetting";

inline constexpr std::string_view kVignettingSuffix = ".vignetting.png";

struct Cube {
  std::string text;
  double largest_error;  // of trilinear interpolation, at the centres of its cells
};

Cube cube_of(calibration::Look look, const std::string& title, int size, float gamma);

// 16-bit RGB, white where no light is lost.
Photo vignetting_of(const calibration::Look& look, cv::Size size, float gamma);

}  // namespace onepass::tool
