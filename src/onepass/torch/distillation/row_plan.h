// How a head that needs whole rows of float32 logits spends its memory.
//
// Forward takes a chunk of rows at a time, and keeps the logits' gradient for as many classes as
// fit. Backward finds the other classes' logits again, in tiles of any shape.
#pragma once

#include <c10/core/SymInt.h>

#include <cstdint>
#include <optional>

#include "onepass/torch/losses/head_plan.h"

namespace onepass::ops {

template <typename Int>
struct RowSizes {
  Int tokens, rows, classes;
  Int hidden;             // the student's
  int64_t element_bytes;  // of the student's operands, and of the logits' gradient
  int64_t models;
  Int operand_bytes;  // of one row of every model's input, or of its weight
  Int copied_bytes;   // the part of that for the weights that the products cannot read as they are
};

class RowPlan {
 public:
  explicit RowPlan(std::optional<int64_t> max_workspace_bytes);

  // It never branches on a size, so a compiled graph serves all of them.
  [[nodiscard]] c10::SymInt kept_bytes(const RowSizes<c10::SymInt>& sizes) const;

  // Raises if the cap is too small for a few rows.
  void check(const char* op, const RowSizes<int64_t>& sizes) const;

  // Forward's chunks, and the pieces of the weights that it multiplies by at a time.
  struct Chunks {
    int64_t rows, classes;
  };
  // Ranks that share `all_classes` must choose the same rows. It is 0 if they are not shared.
  [[nodiscard]] Chunks chunks(const RowSizes<int64_t>& sizes, int64_t kept_bytes,
                              bool copies_inputs, int64_t all_classes) const;

  // The rows of a chunk that stores no logits, or 0 if a copy of the weight leaves too little room.
  [[nodiscard]] int64_t fused_rows(const HeadSizes<int64_t>& sizes, int64_t tokens,
                                   int64_t kept_bytes) const;

  // The rows of a chunk whose logits both models' fused products store.
  [[nodiscard]] int64_t fused_pair_rows(const RowSizes<int64_t>& sizes, bool copies_inputs) const;

  // For plan_sweeps. The second is for a forward that needs no whole rows.
  [[nodiscard]] int64_t backward_room(const RowSizes<int64_t>& sizes, int64_t kept_bytes) const;
  [[nodiscard]] int64_t tile_room(const RowSizes<int64_t>& sizes) const;

  // cuBLAS's, on top of the rest.
  [[nodiscard]] int64_t forward_scratch_bytes() const;
  [[nodiscard]] int64_t backward_scratch_bytes() const;

 private:
  std::optional<int64_t> cap_;
};

}  // namespace onepass::ops
