// The calibration file, as docs/calibration.md describes it.
#pragma once

#include "onepass/calibration/calibration.h"
#include "onepass/calibration/document.h"

namespace onepass::calibration {

inline constexpr int kFileVersion = 1;

// Takes PPISP's ppisp_params.json too.
Calibration read_document(const Value& document);

// Refuses whatever read_document would.
Value write_document(const Calibration& calibration);

}  // namespace onepass::calibration
