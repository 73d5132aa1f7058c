#include "onepass/core/host_memory.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

// A wheel is compiled against a glibc that lacks this, and mostly runs on one that has it.
#if !__GLIBC_PREREQ(2, 33)
struct mallinfo2 {
  size_t arena, ordblks, smblks, hblks, hblkhd, usmblks, fsmblks, uordblks, fordblks, keepcost;
};
extern "C" [[gnu::weak]] struct mallinfo2 mallinfo2();
#endif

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
#if !__GLIBC_PREREQ(2, 33)
  if (mallinfo2 == nullptr) {
    // These counts wrap at 4 GiB. Following them keeps every change of less than 2 GiB exact.
    const struct mallinfo wrapped = mallinfo();
    const uint32_t now = static_cast<uint32_t>(wrapped.uordblks) + wrapped.hblkhd;
    static thread_local int64_t total = now;
    return total += static_cast<int32_t>(now - static_cast<uint32_t>(total));
  }
#endif
  const struct mallinfo2 usage = mallinfo2();
  return static_cast<int64_t>(usage.uordblks + usage.hblkhd);
}

int64_t release_free_host_pages() {
  const int64_t before = resident_bytes();
  malloc_trim(0);
  return std::max<int64_t>(before - resident_bytes(), 0);
}

}  // namespace onepass
