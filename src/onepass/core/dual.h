// A number with its derivative. Running a formula on these gives one column of its Jacobian, so
// small per-parameter formulas need no hand-written backward.
#pragma once

#include "onepass/core/macros.h"

namespace onepass {

struct Dual {
  float value = 0;
  float slope = 0;

  Dual() = default;
  ONEPASS_INLINE Dual(float constant) : value(constant) {}
  ONEPASS_INLINE Dual(float at, float derivative) : value(at), slope(derivative) {}

  ONEPASS_INLINE friend Dual operator+(Dual a, Dual b) {
    return {a.value + b.value, a.slope + b.slope};
  }
  ONEPASS_INLINE friend Dual operator-(Dual a, Dual b) {
    return {a.value - b.value, a.slope - b.slope};
  }
  ONEPASS_INLINE friend Dual operator*(Dual a, Dual b) {
    return {a.value * b.value, a.slope * b.value + a.value * b.slope};
  }
  ONEPASS_INLINE friend Dual operator/(Dual a, Dual b) {
    const float quotient = a.value / b.value;
    return {quotient, (a.slope - quotient * b.slope) / b.value};
  }
};

}  // namespace onepass
