#include "tool/readers.h"

#include <fcntl.h>
#include <unistd.h>

#include "tool/paths.h"

namespace onepass::tool {

namespace fs = std::filesystem;

Readers Readers::of_all(const std::set<fs::path>& files, const fs::path& output) {
  std::set<fs::path> seen;
  // The folders above the output guard it as they guard the files.
  for (fs::path above = resolved_folder(fs::absolute(output).parent_path());
       seen.insert(above).second;) {
    above = above.parent_path();
  }
  Readers readers;
  struct stat status{};
  for (const fs::path& file : files) {
    std::error_code missing;
    const fs::path real = fs::canonical(file, missing);
    if (stat(real.c_str(), &status) != 0) {
      continue;
    }
    readers.limit(status.st_mode | S_IRWXU, status.st_gid);
    for (fs::path above = real.parent_path();
         seen.insert(above).second && stat(above.c_str(), &status) == 0;
         above = above.parent_path()) {
      readers.limit(S_IRWXU | ((status.st_mode & S_IXGRP) != 0 ? S_IRWXG : 0) |
                        ((status.st_mode & S_IXOTH) != 0 ? S_IRWXO : 0),
                    status.st_gid);
    }
  }
  return readers;
}

void Readers::limit_to_file(const fs::path& file) {
  if (struct stat status{}; stat(file.c_str(), &status) == 0) {
    limit(status.st_mode, status.st_gid);
  }
}

void Readers::limit(mode_t mode, gid_t group) {
  mode_ &= mode;
  if ((mode & (S_IRGRP | S_IROTH)) == S_IRGRP) {
    mode_ &= group_.value_or(group) == group ? ACCESSPERMS : S_IRWXU;
    group_ = group;
  }
}

int Readers::create(const fs::path& file) const {
  const int descriptor = open(file.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode_);
  // What only one group could read must not open to another.
  if (descriptor >= 0 && group_ && fchown(descriptor, -1, *group_) != 0) {
    fchmod(descriptor, mode_ & S_IRWXU);
  }
  return descriptor;
}

}  // namespace onepass::tool
