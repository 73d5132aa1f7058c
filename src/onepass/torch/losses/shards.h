// The steps that a loss adds when its classes are split over a process group.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "onepass/losses/cross_entropy.h"
#include "onepass/losses/tokens.h"
#include "onepass/torch/losses/settings.h"
#include "onepass/torch/ownership.h"

namespace onepass::ops {

// It waits for the device. There are `class_weights` of those.
losses::Fingerprint fingerprint_of(Call& call, const losses::Labels& labels, int64_t class_weights);

// Room for this rank's first class and the number of all classes. It is empty if they are known.
Result make_layout(const Call& call, bool is_lacking);

// What decides a linear loss's collectives. A loss of logits leaves it at 0.
struct HeadFacts {
  int64_t hidden = 0, rows = 0;
  bool sums_input_gradient = false;
};

// Takes a loss from the summaries of this rank's classes to those of all. Without shards it does
// nothing.
class ShardExchange {
 public:
  // This rank has `own_classes`, and `summaries` is where the result goes.
  ShardExchange(const Call& call, LossSettings& settings, c10::SymInt own_classes,
                const Result& summaries);

  // Raises on every rank unless all were given the same loss. Where the settings and the labels do
  // not know the shards' sizes, it tells them. A CUDA graph goes without, as it cannot read back.
  void compare(Call& call, const LossArguments& args, losses::Labels& labels,
               const HeadFacts& head = {}) const;

  // Where this rank's own summaries go first.
  [[nodiscard]] losses::RowSummary* own_summaries() const;

  void exchange(Call& call, const losses::Labels& labels) const;

  // What `compare` found out, for LossSettings::with_layout. Empty if the settings knew it.
  [[nodiscard]] const at::Tensor& layout() const { return layout_.tensor(); }

 private:
  LossSettings& settings_;
  c10::SymInt own_classes_;
  Result summaries_, message_, layout_;
};

}  // namespace onepass::ops
