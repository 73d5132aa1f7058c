#include "tool/files/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <stdexcept>
#include <system_error>

namespace onepass::tool {

MappedFile::MappedFile(const std::filesystem::path& path) {
  std::error_code error;
  size_ = std::filesystem::file_size(path, error);  // fails for all but regular files
  if (error) {
    throw std::system_error(error, "cannot be read");
  }
  if (size_ == 0) {
    throw std::runtime_error("the file is empty");
  }
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) {
    throw std::system_error(errno, std::generic_category(), "cannot be read");
  }
  data_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const int cause = errno;
  close(descriptor);
  if (data_ == MAP_FAILED) {
    throw std::system_error(cause, std::generic_category(), "cannot be read");
  }
}

MappedFile::~MappedFile() { munmap(data_, size_); }

}  // namespace onepass::tool
