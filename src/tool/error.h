#pragma once

#include <sstream>
#include <stdexcept>

namespace onepass::tool {

// The message is shown to the user as it is.
template <typename... Parts>
[[noreturn]] void stop(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

}  // namespace onepass::tool
