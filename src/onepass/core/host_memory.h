// What glibc's allocator holds. Tensors on the CPU live there too.
#pragma once

#include <cstdint>

namespace onepass {

// Bytes allocated and not yet freed. Unlike the resident size, this does not move with
// fragmentation or with the pages that happen to have been touched.
int64_t host_bytes_in_use();

// Returns freed pages to the system, and how far that lowered the resident size.
int64_t release_free_host_pages();

}  // namespace onepass
