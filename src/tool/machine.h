// Keeping within the memory and the threads that the process may have.
#pragma once

#include <cstdint>
#include <exception>
#include <string>

namespace onepass::tool {

// Makes an allocation fail where the kernel would kill the process, and lowers OpenCV's count of
// threads to what can start. Call it before any work.
void fit_to_machine();

// In bytes.
int64_t free_memory();

bool is_out_of_memory(const std::exception& error);

// As `what`, but in plain words for the errors of the allocator and of OpenCV.
std::string message_of(const std::exception& error);

}  // namespace onepass::tool
