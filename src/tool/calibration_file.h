// Calibration files as the tool needs them. The format itself is the library's.
#pragma once

#include <filesystem>
#include <string>

#include "onepass/calibration/calibration.h"

namespace onepass::tool {

calibration::Calibration read_calibration(const std::filesystem::path& file);

std::string calibration_text(const calibration::Calibration& calibration);

}  // namespace onepass::tool
