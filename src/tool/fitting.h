// From a folder's photos to their calibration.
#pragma once

#include "onepass/calibration/fit/fit.h"
#include "onepass/calibration/fit/pairs.h"
#include "tool/inputs.h"
#include "tool/options.h"

namespace onepass::tool {

// Photos are numbered as the calibration's images, and cameras as its cameras.
struct FittedPhotos {
  calibration::Calibration calibration;
  calibration::Gaps gaps;
  std::vector<calibration::PhotoPair> pairs;
  calibration::Disagreements disagreements;
};

// Reports how well it went, and what the photos did not determine. Skipped photos are left out.
// `visitor` sees each photo while it is in memory.
FittedPhotos fit_photos(std::vector<Input>& inputs, const Options& options, const Visitor& visitor,
                        Report& report);

}  // namespace onepass::tool
