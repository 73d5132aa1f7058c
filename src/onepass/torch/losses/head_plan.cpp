#include "onepass/torch/losses/head_plan.h"

#include <algorithm>
#include <cmath>

#include "onepass/core/index.h"

namespace onepass::ops {
namespace {

using c10::SymInt;

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kSumBytes = sizeof(float);
constexpr int64_t kPerTokenBytes = 128;  // summaries, row numbers and per-token results

// Measured on an H100. Larger chunks and tiles than these gain little.
constexpr int64_t kChunkBytes = 1100 * kMiB;
constexpr int64_t kTileBytes = 512 * kMiB;
constexpr int64_t kSummaryBytes = 48 * kMiB;     // of a fused product's sums for each tile
constexpr int64_t kLeastTileBytes = 320 * kMiB;  // of a fused head, which keeps more instead
// Each chunk reads the weight twice and may rewrite its float32 sum. Below these many rows, that
// takes longer than finding the logits again.
constexpr int64_t kLeastChunkRows = 256;
constexpr int64_t kLeastSummedChunkRows = 768;
// A tile's side is a multiple of cuBLAS's tiles, or else of a 16-byte access.
constexpr int64_t kCoarseSide = 256;
constexpr int64_t kFineSide = 8;
constexpr int64_t kEfficientSide = 1024;
constexpr int64_t kPaddedClasses = 64;  // so that wide rows start on a cache line

// 1 or 0.
SymInt fits(const SymInt& bytes, const SymInt& room) { return (room - bytes + 1).max(0).min(1); }

Sweep shape_sweep(const HeadSizes<int64_t>& sizes, Wanted wanted, bool are_classes_outer,
                  int64_t room) {
  const int64_t element = sizes.element_bytes + sizes.more_per_logit;
  const int64_t operand_row = sizes.hidden * sizes.element_bytes;
  const int64_t per_row = sizes.more_per_row + (sizes.copies_input ? operand_row : 0) +
                          (wanted.input && !are_classes_outer ? sizes.hidden * kSumBytes : 0);
  const int64_t per_class = sizes.more_per_class + (sizes.copies_weight ? operand_row : 0);
  const int64_t per_summed_class =
      per_class + (wanted.weight && are_classes_outer ? sizes.hidden * kSumBytes : 0);
  const int64_t tile_room = std::min(room, kTileBytes);
  const auto classes_beside = [&](int64_t rows) {
    // With every row in the tile, one product makes the weight's gradient and there is no sum.
    const bool is_summed = rows < sizes.rows || sizes.copies_weight;
    const int64_t each = rows * element + (is_summed ? per_summed_class : per_class);
    return std::min((room - rows * per_row) / each, tile_room / (rows * element));
  };
  const auto sweep = [&](int64_t rows) {
    const int64_t most = classes_beside(rows);
    const bool is_whole = most >= padded_classes(sizes.classes);
    return Sweep{wanted, are_classes_outer, rows,
                 is_whole ? sizes.classes : side_at_most(most, sizes.classes)};
  };
  if (classes_beside(sizes.rows) >= std::min(padded_classes(sizes.classes), kEfficientSide)) {
    return sweep(sizes.rows);
  }
  // The side of a square tile that fills the room, with its rows of inputs, weights and sums.
  const double half_linear = static_cast<double>(per_row + per_summed_class) / 2;
  const auto side = static_cast<int64_t>(
      (std::sqrt(half_linear * half_linear + static_cast<double>(element * tile_room)) -
       half_linear) /
      static_cast<double>(element));
  return sweep(side_at_most(side, sizes.rows));
}

// What the strategies are made of.
struct Bytes {
  SymInt input_sums, head_sums, sums;  // the gradients in float32
  SymInt inputs;                       // in the products' precision
  SymInt logit_row, logits, weight_copy;
  SymInt least_chunk;

  Bytes(const HeadSizes<SymInt>& sizes, Wanted wanted) {
    const int64_t element = sizes.element_bytes;
    const SymInt weights = sizes.classes * sizes.hidden;
    logit_row = (sizes.classes + (kPaddedClasses - 1)) / kPaddedClasses * kPaddedClasses * element;
    input_sums = sizes.rows * sizes.hidden * kSumBytes;
    head_sums = ((wanted.weight ? weights : 0) + (wanted.bias ? sizes.classes : 0)) * kSumBytes;
    sums = (wanted.input ? input_sums : 0) + head_sums;
    inputs = sizes.rows * sizes.hidden * element;
    logits = sizes.rows * logit_row;
    weight_copy = sizes.copies_weight ? weights * element : 0;
    least_chunk = sizes.rows.min(wanted.weight ? kLeastSummedChunkRows : kLeastChunkRows) *
                  (logit_row + sizes.hidden * element);
  }
};

HeadPlan plan_stored(const Bytes& bytes, LossNeeds needs, const SymInt& room) {
  const SymInt working_room = bytes.input_sums + bytes.inputs + bytes.weight_copy + kTileBytes;
  const SymInt some_logits = bytes.logits.min((room - working_room).max(0));
  if (needs.is_per_token || needs.is_sharded || needs.learns_numbers) {
    return {static_cast<int64_t>(Strategy::kKeepLogits), some_logits, room};
  }
  const SymInt keeps_gradient = fits(bytes.logits + bytes.weight_copy + bytes.input_sums, room);
  const SymInt keeps_sums =
      (1 - keeps_gradient) * fits(bytes.sums + bytes.weight_copy + bytes.least_chunk, room);
  return {keeps_gradient * static_cast<int64_t>(Strategy::kKeepLogitGradient) +
              keeps_sums * static_cast<int64_t>(Strategy::kKeepSums),
          keeps_gradient * bytes.logits + keeps_sums * bytes.sums +
              (1 - keeps_gradient - keeps_sums) * some_logits,
          room};
}

HeadPlan plan_factored(const HeadSizes<SymInt>& sizes, const Bytes& bytes, Wanted wanted,
                       LossNeeds needs, const SymInt& room) {
  const SymInt origins = sizes.rows * kOriginBytes;
  const SymInt product_row = (sizes.hidden + 7) / 8 * 8 * sizes.element_bytes;
  const SymInt whole = bytes.logits + origins;
  // An entropy's gradient makes backward find the logits again, for which it needs a tile.
  const SymInt beside = bytes.weight_copy + bytes.input_sums +
                        (needs.has_entropies ? bytes.inputs + kLeastTileBytes : 0);
  const SymInt keeps_whole = fits(whole + beside, room);

  const bool can_keep_products =
      !needs.is_sharded && !(needs.is_per_token && (wanted.weight || wanted.bias));
  const SymInt products =
      (wanted.input ? sizes.rows * product_row : 0) + bytes.head_sums +
      (wanted.weight && wanted.bias
           ? sizes.classes * sums_join_bias(sizes.hidden) * ((kBiasColumns - 1) * kSumBytes)
           : 0) +
      origins;
  const SymInt in_chunks =
      can_keep_products
          ? (1 - keeps_whole) * fits(products + bytes.weight_copy + bytes.least_chunk, room)
          : 0;

  // With no copy of the weight, its gradient has the products' precision. Its rows
  // must be whole packs, so that what follows them is aligned.
  const SymInt later = later_half(sizes.rows) * bytes.logit_row;
  const SymInt of_weight =
      sizes.classes * (sizes.hidden + (wanted.bias ? kBiasColumns : 0)) * sizes.element_bytes;
  const SymInt halves =
      later + of_weight + (wanted.input ? (sizes.rows + 1) / 2 * product_row : 0) + origins;
  const bool can_keep_halves = wanted.weight && !sizes.copies_weight;
  const SymInt keeps_halves =
      can_keep_halves
          ? in_chunks * fits(sizes.hidden % 8, 0) *
                fits(later + of_weight * 2 + bytes.inputs * 3 +
                         (wanted.bias ? sizes.rows * (kBiasColumns * sizes.element_bytes) : 0) +
                         origins,
                     room)
          : 0;
  const SymInt keeps_products = in_chunks - keeps_halves;

  const SymInt part =
      whole.min((room - bytes.input_sums * 2 - bytes.weight_copy - kLeastTileBytes).max(0));
  return {keeps_products * static_cast<int64_t>(Strategy::kKeepProducts) +
              keeps_halves * static_cast<int64_t>(Strategy::kKeepHalves) +
              (1 - in_chunks) * static_cast<int64_t>(Strategy::kKeepExponentials),
          keeps_whole * whole + keeps_products * products + keeps_halves * halves +
              (1 - keeps_whole - in_chunks) * part,
          room};
}

}  // namespace

SymInt least_workspace(const SymInt& hidden) {
  // Two sides' operands and sums, and a tile between them, in the least room that is left of it.
  return (hidden * (2 * kFineSide * 2 * kSumBytes) + kFineSide * kPaddedClasses * kSumBytes) * 2;
}

int64_t product_scratch_bytes(int64_t room) { return std::min(room / 32, 32 * kMiB); }

int64_t exponentials_scratch_bytes(int64_t room) { return std::min(room / 32, kSummaryBytes); }

int64_t summary_scratch_bytes(int64_t room) { return std::min(room / 4, kSummaryBytes); }

HeadPlan plan_head(const HeadSizes<SymInt>& sizes, const SymInt& positions, Wanted wanted,
                   LossNeeds needs, std::optional<int64_t> max_workspace_bytes) {
  const Bytes bytes(sizes, wanted);
  SymInt room = bytes.sums + bytes.weight_copy + kChunkBytes;
  if (max_workspace_bytes.has_value()) {
    // A sixteenth is for cuBLAS and for the allocator's rounding. No machine has the larger bound.
    const int64_t most = std::min(*max_workspace_bytes, int64_t{1} << 56);
    room = (positions * -kPerTokenBytes + (most - most / 16)).max(most / 2);
  }
  if (!wanted.any() || (sizes.is_fused && (needs.learns_numbers || !needs.can_be_factored))) {
    return {static_cast<int64_t>(Strategy::kKeepLogits), 0, room};
  }
  return sizes.is_fused ? plan_factored(sizes, bytes, wanted, needs, room)
                        : plan_stored(bytes, needs, room);
}

std::vector<Range> split(Range whole, int64_t most) {
  std::vector<Range> pieces;
  if (whole.size == 0) {
    return pieces;
  }
  const int64_t even = ceil_div(whole.size, ceil_div(whole.size, most));
  const int64_t size = std::min(ceil_div(even, kCoarseSide) * kCoarseSide, most);
  for (int64_t start = whole.start; start < whole.end(); start += size) {
    pieces.push_back({start, std::min(size, whole.end() - start)});
  }
  return pieces;
}

int64_t side_at_most(int64_t most, int64_t whole) {
  if (most >= whole) {
    return whole;
  }
  const int64_t granule = most >= kCoarseSide ? kCoarseSide : kFineSide;
  return std::min(std::max(most / granule * granule, kFineSide), whole);
}

int64_t padded_classes(int64_t classes) {
  const int64_t granule = classes > kCoarseSide ? kPaddedClasses : kFineSide;
  return ceil_div(classes, granule) * granule;
}

int64_t kept_classes(const HeadSizes<int64_t>& sizes, int64_t kept_bytes) {
  const int64_t most = kept_bytes / (std::max<int64_t>(sizes.rows, 1) * sizes.element_bytes);
  return most >= padded_classes(sizes.classes) ? sizes.classes : most / kCoarseSide * kCoarseSide;
}

int64_t chunk_rows(const HeadSizes<int64_t>& sizes, int64_t room) {
  const int64_t weight_copy = sizes.copies_weight ? sizes.classes * sizes.hidden : 0;
  const int64_t input_copies = sizes.is_fused ? 2 : 1;  // the second is scaled
  const int64_t most = (room / sizes.element_bytes - weight_copy) /
                       (padded_classes(sizes.classes) + input_copies * sizes.hidden +
                        (sizes.is_fused ? kPaddedClasses : 0));
  return side_at_most(most, sizes.rows);
}

std::vector<Sweep> plan_sweeps(const HeadSizes<int64_t>& sizes, Wanted wanted, int64_t room) {
  room = std::max(room - (wanted.bias ? 2 * sizes.classes * kSumBytes : 0), room / 2);
  if (!wanted.input || !wanted.weight) {
    return {shape_sweep(sizes, wanted, !wanted.input, room)};
  }
  const int64_t whole_sum = std::min(sizes.rows, sizes.classes) * sizes.hidden * kSumBytes;
  if (whole_sum <= room / 8 * 5) {
    return {shape_sweep(sizes, wanted, sizes.rows <= sizes.classes, room - whole_sum)};
  }
  return {shape_sweep(sizes, {.input = true}, false, room),
          shape_sweep(sizes, {.weight = true, .bias = wanted.bias}, true, room)};
}

Sweep plan_fused_summary(const HeadSizes<int64_t>& sizes, int64_t room) {
  const int64_t most =
      std::min(room / 3, kTileBytes) / (ceil_div(sizes.hidden, 8) * 8 * sizes.element_bytes);
  return {{},
          true,
          sizes.copies_input ? side_at_most(most, sizes.rows) : sizes.rows,
          sizes.copies_weight ? side_at_most(most, sizes.classes) : sizes.classes};
}

}  // namespace onepass::ops
