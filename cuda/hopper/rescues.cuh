// The strips of a product that have to be done again, since a guess about some row was too far off.
//
// The GPU makes the list and reads it, so the host never waits. With an empty list the second
// product returns at once.
#pragma once

#include "hopper/schedule.cuh"

namespace onepass::cuda::hopper {

struct Rescues {
  int strip_rows, strips;
  int* is_chosen;
  int* chosen;  // as Schedule has it

  Rescues(const CudaContext& context, const Schedule& schedule)
      : strip_rows(schedule.strip_rows()),
        strips(schedule.strips),
        is_chosen(context.scratch.array<int>(int64_t{2} * strips + 1)),
        chosen(is_chosen + strips) {}

  // For every row, in a kernel before any that adds.
  __device__ void clear(int64_t row) const {
    if (row < strips) {
      is_chosen[row] = 0;
      chosen[row] = 0;
    }
  }

  __device__ void add(int row) const {
    if (const int strip = row / strip_rows; atomicExch(&is_chosen[strip], 1) == 0) {
      chosen[1 + atomicAdd(chosen, 1)] = strip;
    }
  }
};

}  // namespace onepass::cuda::hopper
