// What is thrown for a calibration that cannot be read, written or matched.
#pragma once

#include <sstream>

#include "onepass/core/error.h"

namespace onepass::calibration {

class BadCalibration : public Error {
 public:
  using Error::Error;
};

// The caller adds the file's name, so the message may call the file "it".
template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw BadCalibration(message.str());
}

}  // namespace onepass::calibration
