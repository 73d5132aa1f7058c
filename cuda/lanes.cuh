// Four floats of one thread that act as one value, like core/lanes.h on a CPU. A formula that
// branches on its options then does so once for all four, and need not be compiled for each choice.
#pragma once

#include <array>

#include "onepass/core/scalar_math.h"
#include "pack.cuh"

namespace onepass::cuda {

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and operators
#define ONEPASS_EACH_LANE(Type, expression) \
  Type result;                              \
  ONEPASS_UNROLL                            \
  for (int i = 0; i < kCount; ++i) {        \
    result.raw[i] = (expression);           \
  }                                         \
  return result

#define ONEPASS_LANE_OPERATOR(Type, symbol)                                                \
  ONEPASS_INLINE friend Type operator symbol(const ThreadLanes& a, const ThreadLanes& b) { \
    ONEPASS_EACH_LANE(Type, a.raw[i] symbol b.raw[i]);                                     \
  }
// NOLINTEND(bugprone-macro-parentheses)

struct ThreadLanes {
  static constexpr int kCount = 4;

  struct Mask {
    std::array<bool, kCount> raw;
  };

  Floats<kCount> raw;

  ThreadLanes() = default;
  // Implicit, so that formulas mix lanes and constants.
  ONEPASS_INLINE ThreadLanes(float value) : raw{value, value, value, value} {}
  ONEPASS_INLINE explicit ThreadLanes(const Floats<kCount>& values) : raw(values) {}

  ONEPASS_INLINE static ThreadLanes numbers() { return ThreadLanes(Floats<kCount>{0, 1, 2, 3}); }

  ONEPASS_LANE_OPERATOR(ThreadLanes, +)
  ONEPASS_LANE_OPERATOR(ThreadLanes, -)
  ONEPASS_LANE_OPERATOR(ThreadLanes, *)
  ONEPASS_LANE_OPERATOR(Mask, <)
  ONEPASS_LANE_OPERATOR(Mask, ==)

  ONEPASS_INLINE ThreadLanes& operator+=(const ThreadLanes& other) { return *this = *this + other; }

  ONEPASS_INLINE friend ThreadLanes operator-(const ThreadLanes& a) {
    ONEPASS_EACH_LANE(ThreadLanes, -a.raw[i]);
  }
  ONEPASS_INLINE friend ThreadLanes select(const Mask& mask, const ThreadLanes& chosen,
                                           const ThreadLanes& otherwise) {
    ONEPASS_EACH_LANE(ThreadLanes, onepass::select(mask.raw[i], chosen.raw[i], otherwise.raw[i]));
  }
  ONEPASS_INLINE friend ThreadLanes at_least(const ThreadLanes& value, const ThreadLanes& bound) {
    ONEPASS_EACH_LANE(ThreadLanes, onepass::at_least(value.raw[i], bound.raw[i]));
  }
  ONEPASS_INLINE friend ThreadLanes at_most(const ThreadLanes& value, const ThreadLanes& bound) {
    ONEPASS_EACH_LANE(ThreadLanes, onepass::at_most(value.raw[i], bound.raw[i]));
  }
  ONEPASS_INLINE friend ThreadLanes fast_exp2(const ThreadLanes& value) {
    ONEPASS_EACH_LANE(ThreadLanes, onepass::fast_exp2(value.raw[i]));
  }
  ONEPASS_INLINE friend ThreadLanes fast_log2(const ThreadLanes& value) {
    ONEPASS_EACH_LANE(ThreadLanes, onepass::fast_log2(value.raw[i]));
  }
  ONEPASS_INLINE friend ThreadLanes fast_reciprocal(const ThreadLanes& value) {
    ONEPASS_EACH_LANE(ThreadLanes, onepass::fast_reciprocal(value.raw[i]));
  }
};

#undef ONEPASS_LANE_OPERATOR
#undef ONEPASS_EACH_LANE

}  // namespace onepass::cuda
