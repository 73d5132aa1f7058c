// Counts the linear loss's rows on the device, and guesses the count until the host has it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <cstdint>
#include <optional>

#include "onepass/torch/ownership.h"

namespace onepass::ops {

// Queues the counting. Work that is queued after it keeps the GPU busy while the host waits.
class PendingCount {
 public:
  // There is at least one position, and no graph is being captured.
  PendingCount(Call& call, const at::Tensor& input, const at::Tensor& target,
               const std::optional<at::Tensor>& token_weight, int64_t ignore_index, int64_t shift);

  // The number of all positions if each gets a row, and otherwise that of the kept tokens.
  [[nodiscard]] int64_t wait() const;

 private:
  int64_t positions_, tokens_;
  at::Tensor counts_, largest_dropped_;  // on the host; the second is only for a small shift
  std::optional<c10::Event> arrival_;
};

// Whether to start the products before the count is known, as if every position had a row.
//
// A right guess spares the GPU about 200 µs of idling, and a wrong one wastes a forward pass. So
// each wrong one doubles the run of full batches that the next guess needs, and N calls can have
// no more than log2(N) of them.
class FullBatchForecast {
 public:
  // This thread's. Another size of head is another job, and starts afresh.
  static FullBatchForecast& of(const at::Tensor& linear_weight);

  [[nodiscard]] bool expects_full() const { return run_ >= needed_; }

  void observe(bool was_full) {
    needed_ *= expects_full() && !was_full ? 2 : 1;
    run_ = was_full ? run_ + 1 : 0;
  }

 private:
  int64_t head_size_ = 0, run_ = 0, needed_ = 4;
};

}  // namespace onepass::ops
