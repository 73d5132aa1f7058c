#pragma once

#include <sstream>
#include <stdexcept>

namespace onepass::tool {

// An output must not be written. That ends the run, where other errors skip only their photo.
struct Conflict : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The message is shown to the user as it is.
template <typename Error = std::runtime_error, typename... Parts>
[[noreturn]] void stop(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

}  // namespace onepass::tool
