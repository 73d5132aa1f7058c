// How many of the input's positions the linear loss multiplies by the head.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

namespace onepass::ops {

// The count during graph capture, when a replay may keep any of the tokens.
inline constexpr int64_t kUnknownCount = -1;

// The number of all positions if each gets a row, and otherwise that of the kept tokens. It is an
// int64 scalar on the CPU, which is how backward knows it without waiting for the GPU.
at::Tensor count_rows(const at::Tensor& input, const at::Tensor& target,
                      const std::optional<at::Tensor>& token_weight, int64_t ignore_index,
                      int64_t shift);

}  // namespace onepass::ops
