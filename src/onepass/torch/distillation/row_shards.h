// Runs a program of distillation/rows.h on rows whose classes may be split over a process group.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "onepass/distillation/rows.h"
#include "onepass/torch/fields.h"
#include "onepass/torch/losses/collectives.h"
#include "onepass/torch/losses/rank_comparison.h"
#include "onepass/torch/ownership.h"

namespace onepass::ops {

// As in LossSettings.
struct Shard {
  ONEPASS_FIELDS((std::string, group), (int64_t, first_class), (int64_t, all_classes));

  [[nodiscard]] bool is_split() const { return !group.empty(); }
  [[nodiscard]] bool lacks_layout() const { return is_split() && all_classes == 0; }
  [[nodiscard]] int64_t classes(int64_t own) const { return is_split() ? all_classes : own; }
  // From ShardedRows::layout.
  [[nodiscard]] Shard with_layout(const Tensor& layout) const;
};

// Numbered on from the functions that ShardExchange tells apart.
enum class RowFunction : uint8_t { kDivergence = 4, kLinearDivergence, kPicks, kTopClasses };

class ShardedRows {
 public:
  ShardedRows(const Call& call, at::Device device, Shard shard);

  // Like ShardExchange::compare. The labels learn how many classes there are in all.
  void compare(Call& call, RowFunction function, int64_t own_classes, losses::Labels& labels,
               const std::vector<RankFact>& more_facts);

  [[nodiscard]] const Shard& shard() const { return shard_; }
  [[nodiscard]] const Tensor& layout() const { return layout_.tensor(); }

  // All of the program's passes. The two tensors are where its sums are.
  template <typename Program>
  void run(const Program& program, const Tensor& first, const Tensor& second = {}) const {
    using losses::Pass;
    if (!shard_.is_split()) {
      run_pass(program, Pass::kAll);
      return;
    }
    run_pass(program, Pass::kFirst);
    merge(program, Pass::kFirst, first);
    if constexpr (losses::kHasSecond<Program>) {
      run_pass(program, Pass::kSecond);
      merge(program, Pass::kSecond, second);
    }
    run_pass(program, Pass::kGradient);
  }

 private:
  // A Call of its own frees each kernel's scratch before the next.
  template <typename Program>
  void run_pass(const Program& program, losses::Pass pass) const {
    Call(device_).run([&](const auto& context) { losses::run_rows(context, program, pass); });
  }

  template <typename Program>
  void merge(const Program& program, losses::Pass pass, const Tensor& sums) const {
    const int64_t ranks = count_ranks(shard_.group);
    const int64_t rows = program.tile.student.rows;
    Call call(device_);
    const Result gathered = call.result({ranks * rows, sums.size(1)}, at::kFloat);
    gather_from_ranks(shard_.group, gathered.tensor(),
                      sums.narrow(0, program.tile.first_row, rows));
    call.run([&](const auto& context) {
      losses::merge_ranks(context, program, pass, gathered.data(), ranks);
    });
  }

  Shard shard_;
  Result layout_;
  at::Device device_;
};

}  // namespace onepass::ops
