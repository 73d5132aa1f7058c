// Cross-entropy as a head's objective.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <utility>

#include "onepass/losses/cross_entropy.h"
#include "onepass/losses/numbers.h"
#include "onepass/torch/losses/head_objective.h"

namespace onepass::ops {

struct HeadLabels {
  losses::Labels labels;
  int64_t first_class;       // of this rank's part of the head
  at::ScalarType precision;  // of the logits and their gradient
  at::Tensor class_weights;  // those of `labels`, or undefined
};

// Summarizes this rank's classes. `normalizers` is written by choose_unit.
class CrossEntropyForward final : public ForwardObjective {
 public:
  CrossEntropyForward(HeadLabels head, losses::RowSummary* summaries,
                      losses::Normalizers* normalizers)
      : head_(std::move(head)), summaries_(summaries), normalizers_(normalizers) {}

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
  CrossEntropyBackward(HeadLabels head, const losses::GradientInputs& saved,
                       losses::NumberSlopes* number_slopes)
      : head_(std::move(head)), saved_(saved), number_slopes_(number_slopes) {}

  const float* choose_scale(Call& call, Strategy strategy) override;
  GradientSum::Correction plan_correction(const LinearLayer& layer, const HeadRows& rows) override;
  void differentiate(LogitProduct& product, Tile tile, const at::Tensor& kept,
                     const at::Tensor& gradient, bool is_first_sweep) const override;

 private:
  HeadLabels head_;
  losses::GradientInputs saved_;
  losses::NumberSlopes* number_slopes_;
  std::optional<Result> rounding_;  // of each row's gradient, in a fused head
  std::optional<Result> storage_;   // of the next
  losses::Normalizers* in_units_ = nullptr;
};

}  // namespace onepass::ops
