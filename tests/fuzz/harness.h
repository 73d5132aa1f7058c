// What every fuzzer needs: files for a reader to open, and telling its refusals from its faults.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

namespace onepass::fuzz {

inline void require(bool holds, std::string_view promise) {
  if (!holds) {
    std::cerr << "Broken promise: " << promise << "\n";
    std::abort();
  }
}

// Any other exception, such as std::out_of_range or std::bad_alloc, is a finding.
template <typename Read>
auto unless_refused(const Read& read) -> std::optional<decltype(read())> {
  try {
    return read();
  } catch (const std::runtime_error&) {
    return std::nullopt;
  }
}

class ScratchFolder {
 public:
  ScratchFolder() {
    std::string name = std::filesystem::temp_directory_path() / "onepass-fuzz-XXXXXX";
    require(mkdtemp(name.data()) != nullptr, "a scratch folder can be made");
    path_ = name;
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  void write(const std::string& name, std::string_view content) const {
    std::ofstream file(path_ / name, std::ios::binary);
    require(!(file << content).flush().fail(), "a scratch file can be written");
  }

 private:
  std::filesystem::path path_;
};

}  // namespace onepass::fuzz
