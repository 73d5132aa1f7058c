// Who may read an output: nobody who could not read what it was made from.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <optional>
#include <set>

namespace onepass::tool {

class Readers {
 public:
  // Those who can read every one of `files`, among those who can reach the folder of `output`.
  static Readers of_all(const std::set<std::filesystem::path>& files,
                        const std::filesystem::path& output);

  // A file that does not exist limits nothing.
  void limit_to_file(const std::filesystem::path& file);

  // A new file's descriptor, for writing, or -1.
  [[nodiscard]] int create(const std::filesystem::path& file) const;

 private:
  void limit(mode_t mode, gid_t group);

  mode_t mode_ = DEFFILEMODE;
  std::optional<gid_t> group_;  // if only its members and the owner may read
};

}  // namespace onepass::tool
