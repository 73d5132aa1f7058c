// A calibration's JSON text. The format itself is the library's.
#pragma once

#include <filesystem>
#include <istream>
#include <string>

#include "onepass/calibration/calibration.h"
#include "onepass/calibration/document.h"

namespace onepass::tool {

calibration::Value parse_document(std::istream& json);

calibration::Calibration read_calibration(const std::filesystem::path& file);

std::string calibration_text(const calibration::Calibration& calibration);

}  // namespace onepass::tool
