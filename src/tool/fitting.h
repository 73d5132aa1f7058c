// From a folder's photos to their calibration.
#pragma once

#include "onepass/calibration/fit/fit.h"
#include "tool/inputs.h"
#include "tool/options.h"

namespace onepass::tool {

// Reports how well it went, and what the photos did not determine. Skipped photos are left out.
// `visitor` sees each photo while it is in memory.
calibration::Fit fit_photos(std::vector<Input>& inputs, const Options& options,
                            const Visitor& visitor, Report& report);

}  // namespace onepass::tool
