#include "tool/files/library_messages.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

namespace onepass::tool {
namespace {

constexpr size_t kMostLetters = 200;

thread_local std::string* taken = nullptr;

ssize_t take_or_print(void* /*cookie*/, const char* data, size_t size) {
  if (taken == nullptr) {
    return std::max<ssize_t>(write(STDERR_FILENO, data, size), 0);
  }
  taken->append(data, std::min(size, kMostLetters - taken->size()));
  return static_cast<ssize_t>(size);
}

// Before there are threads. Redirecting the descriptor instead would silence all of them.
[[gnu::constructor]] void replace_stderr() {
  if (FILE* stream = fopencookie(nullptr, "w", {nullptr, take_or_print, nullptr, nullptr})) {
    std::setvbuf(stream, nullptr, _IONBF, 0);
    stderr = stream;
  }
}

}  // namespace

LibraryMessages::LibraryMessages() {
  text_.reserve(kMostLetters);  // so that nothing can throw inside the C library
  taken = &text_;
}

LibraryMessages::~LibraryMessages() { taken = nullptr; }

}  // namespace onepass::tool
