// The ppisp_params.json that NVIDIA's PPISP exports. It holds colours as chromaticity offsets, and
// lists its frames without names.
#pragma once

#include <string>

#include "onepass/calibration/calibration.h"
#include "onepass/calibration/field.h"
#include "onepass/calibration/json.h"

namespace onepass::calibration {

// Every image's camera is left at 0: the file counts each camera's frames, but does not say which.
Calibration read_ppisp_document(const Field& file);

Json write_ppisp_document(const Calibration& calibration, const std::string& ppisp_version);

}  // namespace onepass::calibration
