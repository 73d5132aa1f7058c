// A file's bytes. They are mapped, so looking at a header reads only the pages that it is in.
#pragma once

#include <filesystem>
#include <string_view>

namespace onepass::tool {

class MappedFile {
 public:
  // Throws for a file that is empty, or not a plain one.
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  [[nodiscard]] std::string_view content() const { return {static_cast<char*>(data_), size_}; }

 private:
  void* data_ = nullptr;
  size_t size_ = 0;
};

inline bool have_same_bytes(const std::filesystem::path& one, const std::filesystem::path& other) {
  return MappedFile(one).content() == MappedFile(other).content();
}

}  // namespace onepass::tool
