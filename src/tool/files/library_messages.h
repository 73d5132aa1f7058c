// libde265, dav1d and the libjpeg inside LibRaw print what they think of damaged data, and the
// libraries that call them offer no way to stop that.
#pragma once

#include <string>

namespace onepass::tool {

// While it lives, it takes what this thread prints to `stderr`.
class LibraryMessages {
 public:
  LibraryMessages();
  LibraryMessages(const LibraryMessages&) = delete;
  LibraryMessages& operator=(const LibraryMessages&) = delete;
  ~LibraryMessages();

  [[nodiscard]] std::string first_line() const { return text_.substr(0, text_.find('\n')); }

 private:
  std::string text_;
};

}  // namespace onepass::tool
