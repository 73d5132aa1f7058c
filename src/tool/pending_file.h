// Writing a file so that it appears whole or not at all.
#pragma once

#include <filesystem>
#include <shared_mutex>
#include <string_view>

#include "tool/readers.h"

namespace onepass::tool {

// A file that is written under a hidden name, and removed unless it is given its own.
class PendingFile {
 public:
  // Makes the file's folder. Only those of `readers` may read it who could read `source`, if there
  // is one, and the file that it replaces.
  PendingFile(std::filesystem::path file, std::string_view content,
              const std::filesystem::path& source, Readers readers);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  // False if the name is taken. Of several processes that try at once, one succeeds.
  [[nodiscard]] bool take_free_name();
  void replace();

 private:
  [[noreturn]] void fail(int cause) const;

  std::filesystem::path file_, temporary_;
  std::shared_lock<std::shared_mutex> delays_signals_;
};

// Makes Ctrl-C and the like wait for the writes in progress, and keeps messages out of the files.
// Call it before any thread starts.
void protect_writes();

}  // namespace onepass::tool
