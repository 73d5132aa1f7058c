// The collectives of a loss whose classes are split over a process group.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "onepass/losses/cross_entropy.h"
#include "onepass/torch/losses/settings.h"
#include "onepass/torch/ownership.h"

namespace onepass::ops {

// Takes a loss from the summaries of this rank's classes to those of all, in one all-gather.
// Without shards it does nothing.
class ShardExchange {
 public:
  // `summaries` is where the result goes.
  ShardExchange(const Call& call, const LossSettings& settings, const Result& summaries);

  // Where this rank's own summaries go first.
  [[nodiscard]] losses::RowSummary* own_summaries() const;

  // Returns false if the notes are on the CPU and disagree. Nothing has a meaning then, not even
  // the range of the targets; the caller raises or tries again.
  bool exchange(Call& call, const losses::Labels& labels, int64_t own_classes) const;

  // [ranks, 4]: each rank's ShardNote.
  [[nodiscard]] const at::Tensor& notes() const { return notes_.tensor(); }

 private:
  const LossSettings& settings_;
  int64_t ranks_;
  Result summaries_, message_, notes_;
};

void sum_over_shards(const LossSettings& settings, const at::Tensor& tensor);

}  // namespace onepass::ops
