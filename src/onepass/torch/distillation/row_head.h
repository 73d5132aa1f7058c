// A head's forward and backward on float32 logits, with a teacher's beside them or without.
// row_plan.h says how they are cut.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "onepass/distillation/row_steps.h"
#include "onepass/torch/distillation/row_arguments.h"
#include "onepass/torch/distillation/row_plan.h"
#include "onepass/torch/distillation/row_shards.h"
#include "onepass/torch/losses/head_walk.h"

namespace onepass::ops {

// What a public operator decided. Each pass makes the plan from these again.
struct RowChoices {
  ONEPASS_FIELDS((OptionalTensor, count), (at::ScalarType, precision),
                 (at::ScalarType, teacher_precision), (int64_t, wanted),
                 (SymInt, rows),  // the kept tokens, or all of them where their count is not known
                 (std::optional<int64_t>, max_workspace_bytes));

  static RowChoices make(const char* op, const Head& student, const Head* teacher,
                         const KeptTokens& kept, std::optional<int64_t> max_workspace_bytes);
};

// One call's heads, which have been checked.
struct RowHeads {
  const char* op;
  const Head& student;
  const Head* teacher;  // or null
  SymInt classes;       // this rank's, without those that only pad the weights
  double temperature;
  const RowChoices& choices;

  [[nodiscard]] SymInt tokens() const { return product_of(student.token_shape()); }
  // The tensor in which forward keeps the logits' gradient.
  [[nodiscard]] Result make_kept(const Call& call, bool can_keep) const;
  // Those that every rank must share.
  [[nodiscard]] std::vector<RankFact> facts() const;
};

// Those that are not needed are empty.
struct LayerGradients {
  ONEPASS_FIELDS((Tensor, input), (Tensor, linear_weight), (Tensor, linear_bias));

  static LayerGradients make(const Call& call, const RowHeads& heads, int64_t needed);

  // For autograd: the tensors that get them, and which of those a backward asks for.
  static LayerGradients of(const Head& head) {
    return {head.input, head.linear_weight, head.linear_bias.value_or(Tensor())};
  }
  static int64_t needed(const auto& needs) {
    return Wanted{needs(&LayerGradients::input), needs(&LayerGradients::linear_weight),
                  needs(&LayerGradients::linear_bias)}
        .bits();
  }
};

class RowPass {
 public:
  // `kept` comes from make_kept.
  RowPass(const RowHeads& heads, const losses::Labels& labels, const Shard& shard,
          const Tensor& kept);

  // Forward does this first, before ranks compare their arguments.
  static void check(const RowHeads& heads, const Call& call);

  [[nodiscard]] int64_t rows() const { return rows_.count(); }
  // With no logits, for the steps that see all rows.
  [[nodiscard]] const losses::RowTile& all_rows() const { return all_rows_; }
  [[nodiscard]] bool keeps_gradient() const { return kept_.size(1) > 0; }
  // All rows, with what forward kept as their gradient.
  [[nodiscard]] losses::RowTile kept_tile() const;

  // Forward. Each tile has every class, and its gradient is what is to be kept. `logits` is the
  // student's, which the visit may change.
  using VisitChunk = std::function<void(const losses::RowTile&, const Tensor& logits)>;
  void for_each_chunk(const VisitChunk& visit) const;

  // The same for a fused product, whose tiles have no logits. It does nothing, and returns false,
  // unless the product can have every class at once.
  using VisitFused =
      std::function<void(Call&, const losses::RowTile&, const losses::HeadOperands&)>;
  [[nodiscard]] bool for_each_fused_chunk(const VisitFused& visit) const;

  // The same for both models' fused products, with the student's operands first. It also does
  // nothing if a gradient is to be kept.
  using VisitFusedPair = std::function<void(Call&, const losses::RowTile&,
                                            const std::array<losses::HeadOperands, 2>&)>;
  [[nodiscard]] bool for_each_fused_pair(const VisitFusedPair& visit) const;

  // Forward, for work that needs no whole rows. Each row's tiles come in order, with at most
  // `most_rows` rows. `logits` is the tile's room for them, which is left empty for a fused
  // product.
  using VisitTile =
      std::function<void(const losses::RowTile&, Tile, LogitProduct&, const Tensor& logits)>;
  void for_each_tile(int64_t most_rows, const VisitTile& visit) const;

  // Backward begins with a step that fills these.
  [[nodiscard]] losses::RowCoefficients coefficients() const;

  // A tile that was not kept. It has its gradient and its factors, and `with_logits` adds those.
  struct Missing {
    losses::RowTile tile;
    Tensor gradient;
    const float* row_scales;  // what has joined each row's factor, or null
    std::function<losses::RowTile()> with_logits;
    // In place of that if both models' products are fused. The student's come first.
    std::function<std::array<losses::HeadOperands, 2>(Call&)> operands;
  };
  void multiply_out(const LayerGradients& gradients,
                    const std::function<void(const Missing&)>& differentiate);

 private:
  class Logits;

  [[nodiscard]] losses::RowTile place(Tile tile) const;
  // With what is kept of those rows as its gradient.
  [[nodiscard]] losses::RowTile with_kept(losses::RowTile tile, Range rows) const;
  void clear_padding() const;
  [[nodiscard]] bool can_fuse() const;
  [[nodiscard]] int64_t backward_room() const;
  [[nodiscard]] std::vector<Sweep> backward_sweeps(const std::vector<TileWalk>& walks,
                                                   Wanted wanted) const;
  // One for each model.
  [[nodiscard]] std::vector<TileWalk> walks(bool is_fused, int64_t max_scratch_bytes) const;

  RowPlan plan_;
  std::vector<LinearLayer> layers_;  // the student's first
  Shard shard_;
  Call call_;
  HeadRows rows_;
  RowSizes<int64_t> sizes_;
  losses::RowTile all_rows_;
  Tensor kept_bytes_, kept_;
  Result coefficients_;
};

}  // namespace onepass::ops
