// A look as other programs can apply it: multiply by the vignetting image, then look up the table.
// Both take radiance raised to the power 1 / gamma.
#pragma once

#include <optional>
#include <string>

#include "onepass/calibration/look.h"
#include "tool/files/photo.h"

namespace onepass::tool {

// Every table has this line, by which the tool knows its own.
inline constexpr std::string_view kCubeComment = "# Input: radiance times vignetting";

inline constexpr std::string_view kVignettingSuffix = ".vignetting.png";

inline constexpr double kVisibleLutError = 2.0 / 255;

struct Cube {
  std::string text;
  double largest_error;  // of trilinear interpolation, at three points in each cell
};

// Without a size it has 65 entries a side, or 129 if its error would show.
Cube cube_of(calibration::Look look, const std::string& title, std::optional<int> size,
             float gamma);

// 16-bit RGB, white where no light is lost. For a look that is not yet white at a radiance of 1,
// it is darker throughout, so that the table's inputs end at 1.
Photo vignetting_of(const calibration::Look& look, cv::Size size, float gamma);

}  // namespace onepass::tool
