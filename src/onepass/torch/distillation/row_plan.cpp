#include "onepass/torch/distillation/row_plan.h"

#include <algorithm>

#include "onepass/distillation/fused_products.h"

namespace onepass::ops {
namespace {
namespace row_plan {

using c10::SymInt;

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kLogitBytes = sizeof(float);
constexpr int64_t kPerTokenBytes = 128;  // sums, row numbers and coefficients

// The defaults. A chunk reads every weight, so one of fewer than about 500 rows waits for memory.
constexpr int64_t kKeptBytes = 2048 * kMiB;
constexpr int64_t kChunkBytes = 832 * kMiB;
constexpr int64_t kTileBytes = 224 * kMiB;
constexpr int64_t kScratchBytes = 32 * kMiB;

// What a cap leaves for large buffers, after `slack` for cuBLAS and the allocator's rounding.
template <typename Int>
Int room_in(int64_t cap, int64_t slack, const Int& tokens) {
  const Int left = tokens * -kPerTokenBytes + (cap - slack);
  if constexpr (std::is_same_v<Int, SymInt>) {
    return left.max(cap / 2);
  } else {
    return std::max(left, cap / 2);
  }
}

// The allocator may add up to 1 MiB to each buffer.
int64_t least_slack(int64_t cap) { return std::min(cap / 8, 4 * kMiB); }
// Forward has few buffers, and every row that it gains makes its products faster.
int64_t forward_slack(int64_t cap) { return std::clamp(cap / 64, least_slack(cap), 64 * kMiB); }
int64_t backward_slack(int64_t cap) { return std::max(cap / 16, least_slack(cap)); }

}  // namespace row_plan
}  // namespace

// No machine has the larger bound.
RowPlan::RowPlan(std::optional<int64_t> max_workspace_bytes)
    : cap_(max_workspace_bytes.has_value()
               ? std::optional(std::min(*max_workspace_bytes, int64_t{1} << 56))
               : std::nullopt) {}

c10::SymInt RowPlan::kept_bytes(const RowSizes<c10::SymInt>& sizes) const {
  using namespace row_plan;
  const SymInt all = sizes.rows * ((sizes.classes + 63) / 64 * 64) * sizes.element_bytes;
  SymInt most = kKeptBytes;
  if (cap_.has_value()) {
    const SymInt beside = sizes.rows * (sizes.hidden * kLogitBytes + sizes.operand_bytes * 2) +
                          sizes.classes * sizes.copied_bytes + std::min(kChunkBytes, *cap_ / 2);
    most = (room_in(*cap_, backward_slack(*cap_), sizes.tokens) - beside).max(0);
  }
  // A small part would save less than the smaller chunks cost.
  const SymInt is_worthwhile = (most * 4 - all + 1).max(0).min(1);
  return all.min(most) * is_worthwhile;
}

void RowPlan::check(const char* op, const RowSizes<int64_t>& sizes) const {
  using namespace row_plan;
  constexpr int64_t kLeastRows = 8;
  const int64_t row = padded_classes(sizes.classes) * sizes.models * kLogitBytes;
  const int64_t least = 4 * kLeastRows * (row + 4 * sizes.operand_bytes);
  TORCH_CHECK_VALUE(cap_.value_or(least) >= least, "onepass.", op, ": max_workspace_bytes is ",
                    cap_.value_or(0), ", expected at least ", least, " for a head of this size");
}

RowPlan::Chunks RowPlan::chunks(const RowSizes<int64_t>& sizes, int64_t kept_bytes,
                                bool copies_inputs, int64_t all_classes) const {
  using namespace row_plan;
  const bool is_shared = all_classes > 0;
  int64_t of_copies = sizes.classes * sizes.copied_bytes;
  int64_t of_rows = kChunkBytes;
  if (cap_.has_value()) {
    const int64_t spare = room_in(*cap_, forward_slack(*cap_), sizes.tokens) - kept_bytes;
    of_copies = std::min(of_copies, spare / 2);
    of_rows = is_shared ? std::min(kChunkBytes, *cap_ / 2) / 2
                        : std::min(spare - of_copies, 2 * kChunkBytes);
  }
  const int64_t row =
      padded_classes(is_shared ? all_classes : sizes.classes) * sizes.models * kLogitBytes +
      (copies_inputs || is_shared ? sizes.operand_bytes : 0);
  return {side_at_most(of_rows / row, sizes.rows),
          sizes.copied_bytes > 0 ? side_at_most(of_copies / sizes.copied_bytes, sizes.classes)
                                 : sizes.classes};
}

int64_t RowPlan::fused_rows(const HeadSizes<int64_t>& sizes, int64_t tokens,
                            int64_t kept_bytes) const {
  using namespace row_plan;
  const int64_t operand_row = padded_classes(sizes.hidden) * sizes.element_bytes;
  int64_t room = kTileBytes;
  if (cap_.has_value()) {
    const int64_t spare = room_in(*cap_, backward_slack(*cap_), tokens) - kept_bytes;
    const int64_t of_copy = sizes.copies_weight ? sizes.classes * operand_row : 0;
    if (of_copy > spare / 2) {
      return 0;
    }
    room = std::min(room, spare - of_copy);
  }
  const int64_t row = sizes.classes / losses::kClassesPerPickingByte + kPerTokenBytes +
                      (sizes.copies_input ? operand_row : 0);
  return side_at_most(room / row, sizes.rows);
}

int64_t RowPlan::fused_pair_rows(const RowSizes<int64_t>& sizes, bool copies_inputs) const {
  using namespace row_plan;
  int64_t room = kChunkBytes;
  if (cap_.has_value()) {
    const int64_t buffers = copies_inputs ? 1 + sizes.models : 1;
    room = std::min(room_in(*cap_, std::min(least_slack(*cap_), buffers * kMiB), sizes.tokens),
                    2 * kChunkBytes);
  }
  const int64_t tiles = sizes.models * ceil_div(sizes.classes, losses::kClassesPerStoredTile);
  const int64_t row = tiles * losses::kStoredTileBytes + (copies_inputs ? sizes.operand_bytes : 0);
  return side_at_most(room / row, sizes.rows);
}

int64_t RowPlan::backward_room(const RowSizes<int64_t>& sizes, int64_t kept_bytes) const {
  using namespace row_plan;
  if (cap_.has_value()) {
    return room_in(*cap_, backward_slack(*cap_), sizes.tokens) - kept_bytes;
  }
  // With as much again as the input's float32 sums, plan_sweeps needs only one sweep.
  return kChunkBytes / 2 + 2 * sizes.rows * sizes.hidden * kLogitBytes;
}

int64_t RowPlan::tile_room(const RowSizes<int64_t>& sizes) const {
  using namespace row_plan;
  // The rest is for what is found about each few logits.
  return std::min(backward_room(sizes, 0) / 16 * 15, kTileBytes);
}

int64_t RowPlan::forward_scratch_bytes() const {
  return cap_.has_value() ? row_plan::forward_slack(*cap_) / 4 : row_plan::kScratchBytes;
}

int64_t RowPlan::backward_scratch_bytes() const {
  return cap_.has_value() ? product_scratch_bytes(*cap_) : row_plan::kScratchBytes;
}

}  // namespace onepass::ops
