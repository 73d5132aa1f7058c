#include "onepass/core/host_memory.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace onepass {
namespace {

int64_t resident_bytes() {
  int64_t mapped_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

}  // namespace

int64_t host_bytes_in_use() {
  const struct mallinfo2 usage = mallinfo2();
  return static_cast<int64_t>(usage.uordblks + usage.hblkhd);
}

int64_t release_free_host_pages() {
  const int64_t before = resident_bytes();
  malloc_trim(0);
  return std::max<int64_t>(before - resident_bytes(), 0);
}

}  // namespace onepass
