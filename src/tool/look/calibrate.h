// A fit, with what `correct` and `lut` need to know of the photos when they have only its file.
#pragma once

#include "tool/fitting.h"

namespace onepass::tool {

// As `fit_photos`. The calibration also gets its cameras' sizes, its colour space, and the stops
// with which each group keeps its brightness.
FittedPhotos calibrate(std::vector<Input>& inputs, const Options& options, const Visitor& visitor,
                       Report& report);

}  // namespace onepass::tool
