// Cross-entropy as a head's objective.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "onepass/losses/cross_entropy.h"
#include "onepass/losses/numbers.h"
#include "onepass/torch/losses/head_objective.h"

namespace onepass::ops {

struct HeadLabels {
  losses::Labels labels;
  int64_t first_class;       // of this rank's part of the head
  at::ScalarType precision;  // of the logits and their gradient
};

// Summarizes this rank's classes. `normalizers` is written by choose_unit.
class CrossEntropyForward final : public ForwardObjective {
 public:
  CrossEntropyForward(const HeadLabels& head, losses::RowSummary* summaries,
                      losses::Normalizers* normalizers)
      : head_(head), summaries_(summaries), normalizers_(normalizers) {}

  void summarize(LogitProduct& product, Tile tile, const at::Tensor& logits) const override;
  void choose_unit(Call& call) const override;
  void summarize_with_gradient(LogitProduct& product, Tile tile,
                               const at::Tensor& gradient) const override;

 private:
  HeadLabels head_;
  losses::RowSummary* summaries_;
  losses::Normalizers* normalizers_;
};

class CrossEntropyBackward final : public BackwardObjective {
 public:
  // `number_slopes`, if not null, is added to for each row. That needs kKeepLogits.
  CrossEntropyBackward(const HeadLabels& head, const losses::GradientInputs& saved,
                       losses::NumberSlopes* number_slopes)
      : head_(head), saved_(saved), number_slopes_(number_slopes) {}

  const float* choose_scale(Call& call, Strategy strategy) override;
  void differentiate(LogitProduct& product, Tile tile, const at::Tensor& kept,
                     const at::Tensor& gradient, bool is_first_sweep) const override;

 private:
  HeadLabels head_;
  losses::GradientInputs saved_;
  losses::NumberSlopes* number_slopes_;
  std::optional<Result> storage_;  // of the next
  losses::Normalizers* in_units_ = nullptr;
};

}  // namespace onepass::ops
