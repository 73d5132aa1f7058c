#pragma once

#include <algorithm>
#include <span>

namespace onepass::calibration {

// Reorders `values`, of which there must be some.
inline float median(std::span<float> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return values.size() % 2 == 1 ? *middle
                                : (*middle + *std::max_element(values.begin(), middle)) / 2;
}

}  // namespace onepass::calibration
