// What a calibration's numbers do to light, in the form that the page plots.
#pragma once

#include <array>
#include <vector>

#include "onepass/calibration/calibration.h"

namespace onepass::tool {

// For red, green and blue, values at even steps.
using Curves = std::array<std::vector<float>, 3>;

// The share of the light, from the centre to the darkest corner of a photo of this size.
Curves vignetting_curves(const calibration::Camera& camera, int width, int height);

// The pixel's value, for light from 0 to 1.
Curves response_curves(const calibration::Camera& camera);

// What an image's colour makes of a grey, in stops beside green.
struct Cast {
  float red, blue;
};

Cast cast_of(const calibration::Image& image);

}  // namespace onepass::tool
