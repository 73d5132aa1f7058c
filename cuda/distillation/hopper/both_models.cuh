// What a divergence's two passes share, which each run both models' products in one kernel.
#pragma once

#include "distillation/hopper/level_columns.cuh"
#include "lanes.cuh"

namespace onepass::losses {

// Four of one row's values in a box, which a divergence's formulas take at once.
using Run = cuda::ThreadLanes;

inline constexpr int kBoxRuns = hopper::kBoxValues / Run::kCount;
inline constexpr int kRowRuns = kBoxRuns / 2;  // for each of a thread's two rows

// The first row's runs come first.
__device__ constexpr int index_in_box(int run, int lane) {
  return run % kRowRuns * 8 + run / kRowRuns * 2 + lane / 2 * 4 + lane % 2;
}

__device__ __forceinline__ Run run_of(const hopper::Box& values, int run) {
  return Run(cuda::Floats<Run::kCount>{values[index_in_box(run, 0)], values[index_in_box(run, 1)],
                                       values[index_in_box(run, 2)], values[index_in_box(run, 3)]});
}

// The teacher's comes first.
inline hopper::Products<2> both_products(const HeadOperands& student, const HeadOperands& teacher,
                                         const CUtensorMap& out, const hopper::Schedule& schedule) {
  const auto describe = [&](const HeadOperands& of_model) {
    return hopper::describe(cuda::aligned(of_model.input), cuda::aligned(of_model.weight),
                            schedule);
  };
  return {{describe(teacher), describe(student)}, out, schedule};
}

}  // namespace onepass::losses
