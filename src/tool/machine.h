// Keeping within the memory and the threads that the process may have.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <string>

namespace onepass::tool {

// Makes an allocation fail where the kernel would kill the process, and lowers OpenCV's count of
// threads to what can start. Call it before any work.
void fit_to_machine();

// While one lives, its thread counts as keeping a core busy.
class BusyCore {
 public:
  BusyCore() { ++count; }
  BusyCore(const BusyCore&) = delete;
  BusyCore& operator=(const BusyCore&) = delete;
  ~BusyCore() { --count; }

  static bool are_all_busy();

 private:
  static inline std::atomic<int> count = 0;
};

// In bytes.
int64_t free_memory();

bool is_out_of_memory(const std::exception& error);

// As `what`, but in plain words for the errors of the allocator and of OpenCV.
std::string message_of(const std::exception& error);

}  // namespace onepass::tool
