#include "tool/paths.h"

#include <sys/stat.h>

namespace onepass::tool {

namespace fs = std::filesystem;

std::optional<FileIdentity> identity_of(const fs::path& file) {
  struct stat status{};
  if (stat(file.c_str(), &status) != 0) {
    return std::nullopt;
  }
  return FileIdentity(status.st_dev, status.st_ino);
}

// fs::weakly_canonical stops following links at the first missing part, yet ".." leads back out.
fs::path resolved_folder(const fs::path& folder) {
  fs::path real;
  for (const fs::path& part : fs::absolute(folder)) {
    if (part == "..") {
      real = real.parent_path();
    } else if (part != "." && !part.empty()) {
      real /= part;
      real = identity_of(real) ? fs::canonical(real) : real;
    }
  }
  return real;
}

bool is_inside(const fs::path& file, const fs::path& folder) {
  for (fs::path above = fs::canonical(file); above.has_relative_path();) {
    above = above.parent_path();
    if (fs::equivalent(above, folder)) {
      return true;
    }
  }
  return false;
}

}  // namespace onepass::tool
