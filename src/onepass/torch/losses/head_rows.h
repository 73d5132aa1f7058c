// Which of the input's positions the linear loss multiplies by the head. Each becomes a *row*.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "onepass/losses/labels.h"
#include "onepass/torch/ownership.h"

namespace onepass::ops {

// The count during graph capture, when a replay may keep any of the tokens.
inline constexpr int64_t kUnknownCount = -1;

// The number of all positions if each gets a row, and otherwise that of the kept tokens. It is an
// int64 scalar on the CPU, which is how backward knows it without waiting for the GPU.
at::Tensor count_rows(const at::Tensor& input, const at::Tensor& target,
                      const std::optional<at::Tensor>& token_weight, int64_t ignore_index,
                      int64_t shift);

// That result, for a number that is known or guessed.
at::Tensor as_count(int64_t rows);

// Whether the count is missing, or would be frozen into a graph. A mode that only watches, as
// selective checkpointing does, must not change the plan: a recomputation may run without it.
bool is_traced(const at::Tensor& count);

struct RowCount {
  int64_t count;
  bool is_packed;  // the kept tokens alone; otherwise every position, which then needs no copy
};

// From the result of count_rows, which is checked. A shift makes the tokens fewer than the
// positions.
RowCount read_count(const at::Tensor& count, int64_t positions, int64_t tokens);

// Each row's token and its position in the input, on the device.
class HeadRows {
 public:
  HeadRows(Call& call, const losses::Labels& labels, RowCount rows);

  [[nodiscard]] int64_t count() const { return rows_.count; }
  [[nodiscard]] bool is_packed() const { return rows_.is_packed; }
  [[nodiscard]] const int64_t* tokens() const { return tokens_.data<int64_t>(); }
  [[nodiscard]] const int64_t* positions() const { return positions_.data<int64_t>(); }
  // Null where each row is at the position of its own number.
  [[nodiscard]] const int64_t* packed_positions() const {
    return is_packed() ? positions() : nullptr;
  }

 private:
  RowCount rows_;
  Result tokens_, positions_;
};

}  // namespace onepass::ops
