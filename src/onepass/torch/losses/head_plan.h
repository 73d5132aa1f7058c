// How the linear loss spends its memory: what forward keeps, and how logits are cut into tiles.
#pragma once

#include <c10/core/SymInt.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace onepass::ops {

struct Wanted {
  bool input = false, weight = false, bias = false;

  static Wanted from_bits(int64_t bits) {
    return {(bits & 1) != 0, (bits & 2) != 0, (bits & 4) != 0};
  }
  [[nodiscard]] int64_t bits() const { return (input ? 1 : 0) | (weight ? 2 : 0) | (bias ? 4 : 0); }
  [[nodiscard]] bool any() const { return bits() != 0; }
};

// `Int` is a SymInt where the result decides a shape that torch.compile sees.
template <typename Int>
struct HeadSizes {
  Int rows, hidden, classes;
  int64_t element_bytes;  // of the products' operands, and of logits
  bool copies_weight;     // since the products cannot read it as it is
  bool copies_input = true;
  bool is_fused = false;  // the softmax runs inside the product, which stores no logits
  // What else a tile needs, such as a teacher's logits and operands.
  int64_t more_per_logit = 0, more_per_row = 0, more_per_class = 0;
};

// What forward leaves for backward.
enum class Strategy : uint8_t {
  // As many logits as fit; backward finds the others again. The only way when the upstream gradient
  // differs between tokens, or when other ranks have part of each row.
  kKeepLogits,
  // The gradients in float32, summed over chunks of tokens. Backward scales and rounds them.
  kKeepSums,
  // The gradient of all logits. Backward multiplies it out, with no float32 copy of the result.
  kKeepLogitGradient,
  // A fused head has the rest in place of the last two, and keeps no logits in the first.
  // As many of the logits' exponentials as fit, for any upstream gradient.
  kKeepExponentials,
  // Their products with the operands, from chunks of tokens. The head's gradients are summed over
  // tokens, so only a frozen head can take a different upstream gradient for each.
  kKeepProducts,
  // Where there would be just two chunks: the first one's products and the second one's
  // exponentials.
  // In the same memory, that spares the weight's gradient its float32 sum.
  kKeepHalves,
};

inline bool is_factored(Strategy strategy) {
  return strategy == Strategy::kKeepExponentials || strategy == Strategy::kKeepProducts ||
         strategy == Strategy::kKeepHalves;
}

// Whether forward multiplies out gradients, and so needs the loss's normalizers before the loss.
inline bool chooses_unit(Strategy strategy) {
  return strategy != Strategy::kKeepLogits && strategy != Strategy::kKeepExponentials;
}

// What a loss's options leave open until backward.
struct LossNeeds {
  bool is_per_token, is_sharded, learns_numbers;
  bool has_entropies;  // which may get a gradient
  bool can_be_factored;
};

// A fused head's bias can get its gradient as one more column of the weight's, which spares a pass
// over the exponentials. The others keep the product's rows aligned.
inline constexpr int64_t kBiasColumns = 32;

// 1 or 0: whether float32 sums get those columns. Beside a wide head's products the pass is cheap,
// and cuBLAS is slow at summing into the odd width.
template <typename Int>
Int sums_join_bias(const Int& hidden) {
  return 1 / (hidden / 2048 + 1);
}

// Beside each row's exponentials.
inline constexpr int64_t kOriginBytes = 8;

// The most rows that kKeepHalves keeps exponentials for: half, in whole tiles.
template <typename Int>
Int later_half(const Int& rows) {
  return (rows + 511) / 512 * 256;
}

// Beside the kept bytes. torch.compile adds a guard on a size unless it can see that it is never 0
// or 1.
inline constexpr int64_t kSpareBytes = 16;

struct HeadPlan {
  c10::SymInt strategy;
  c10::SymInt kept_bytes;
  c10::SymInt room;  // for what is kept and for the buffers of either pass
};

// It never branches on a size, so a compiled graph serves all of them.
HeadPlan plan_head(const HeadSizes<c10::SymInt>& sizes, const c10::SymInt& positions, Wanted wanted,
                   LossNeeds needs, std::optional<int64_t> max_workspace_bytes);

// The least `max_workspace_bytes` that plan_head takes.
c10::SymInt least_workspace(const c10::SymInt& hidden);

// cuBLAS's, on top of the room.
int64_t product_scratch_bytes(int64_t room);

// For the sums of a fused product that stores exponentials. It takes the place of cuBLAS's.
int64_t exponentials_scratch_bytes(int64_t room);

// For a fused product that stores nothing, and so has the room to itself.
int64_t summary_scratch_bytes(int64_t room);

struct Range {
  int64_t start, size;

  [[nodiscard]] int64_t end() const { return start + size; }
  friend bool operator==(const Range&, const Range&) = default;
};

// Into pieces of at most `most`, evenly where the products' tiles allow.
std::vector<Range> split(Range whole, int64_t most);

// At most `most` of `whole`, and a size that the products are fast at. It is never less than 8.
int64_t side_at_most(int64_t most, int64_t whole);

// The stride of a row of that many logits, or of other halves that a product reads.
int64_t padded_classes(int64_t classes);

// How many classes kKeepLogits or kKeepExponentials keeps.
int64_t kept_classes(const HeadSizes<int64_t>& sizes, int64_t kept_bytes);

// The rows of a chunk in kKeepSums or kKeepProducts.
int64_t chunk_rows(const HeadSizes<int64_t>& sizes, int64_t room);

// One visit to every tile. A gradient is summed over the inner loop one piece at a time, and over
// the outer loop as a whole.
struct Sweep {
  Wanted wanted;
  bool are_classes_outer;
  int64_t tile_rows, tile_classes;
};

// One sweep, or two if neither gradient's float32 sum fits. With nothing wanted, forward's.
std::vector<Sweep> plan_sweeps(const HeadSizes<int64_t>& sizes, Wanted wanted, int64_t room);

// A fused forward's. Only copies of the operands limit its tiles.
Sweep plan_fused_summary(const HeadSizes<int64_t>& sizes, int64_t room);

}  // namespace onepass::ops
