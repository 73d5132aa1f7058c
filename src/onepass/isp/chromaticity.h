// How a frame's colour values become offsets of four chromaticities: blue, red, green and neutral.
#pragma once

#include <array>

#include "onepass/core/macros.h"

namespace onepass::isp {

// The symmetric matrix [[p, q], [q, r]].
struct OffsetMatrix {
  float p, q, r;

  template <typename S>
  ONEPASS_INLINE std::array<S, 2> operator()(const S& first, const S& second) const {
    return {p * first + q * second, q * first + r * second};
  }
};

ONEPASS_INLINE constexpr OffsetMatrix offset_matrix(int point) {
  switch (point) {
    case 0:
      return {0.0480542F, -0.0043631F, 0.0481283F};
    case 1:
      return {0.0580570F, -0.0179872F, 0.0431061F};
    case 2:
      return {0.0433336F, -0.0180537F, 0.0580500F};
    default:
      return {0.0128369F, -0.0034654F, 0.0128158F};
  }
}

}  // namespace onepass::isp
