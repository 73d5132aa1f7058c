// The exception that the torch-free layers throw.
#pragma once

#include <sstream>
#include <stdexcept>

namespace onepass {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  message << "onepass: ";
  (message << ... << parts);
  throw Error(message.str());
}

}  // namespace onepass
