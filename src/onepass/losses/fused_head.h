// Cross-entropy inside the head's product, for bfloat16 on Hopper. Logits stay in registers, in
// float32, and are never stored.
#pragma once

#include <cstdint>

#include "onepass/core/array_view.h"
#include "onepass/core/context.h"
#include "onepass/losses/cross_entropy.h"
#include "onepass/losses/matrices.h"
#include "onepass/losses/numbers.h"

namespace onepass::losses {

// Some rows of the input and a run of the head's classes, in half precision.
struct HeadOperands {
  StridedView<const void, 2> input, weight;
  const void* bias;  // of those classes, or null

  [[nodiscard]] ONEPASS_INLINE int64_t rows() const { return input.sizes[0]; }
  [[nodiscard]] ONEPASS_INLINE int64_t classes() const { return weight.sizes[0]; }
};

struct HeadTile : HeadOperands {
  Labels labels;
  const int64_t* tokens;  // of each row
  int64_t first_class;
};

// A row's target among a tile's classes. If the tile lacks it, some other class stands in.
ONEPASS_INLINE int64_t target_or_stand_in(int64_t target, int64_t first_class, int64_t classes) {
  const auto offset = static_cast<uint64_t>(target) - static_cast<uint64_t>(first_class);
  const auto count = static_cast<uint64_t>(classes);
  return static_cast<int64_t>(offset < count ? offset : offset % count);
}

// The logit of that class, summed in float32, for each row that is not ignored. This one runs on
// any GPU, and with any strides.
void find_target_logits(const CudaContext& context, const HeadTile& tile, float* logits);

// Whether this build has the rest, and that GPU can run it.
bool can_fuse_head(int device);

// What a row's stored exponentials are measured from. See factored_rows.h.
struct RowOrigin {
  float level;
  float rounding;  // about what storing them in bfloat16 added to their sum
};

// Both have no data where nothing is to be stored.
struct Exponentials {
  RowsView<void> values = {};
  RowOrigin* origins = nullptr;
};

// In the next two, the rows of the operands and of the result start on multiples of 16 bytes.

// Like summarize_tile. It takes fewer rows at a time to stay within `max_scratch_bytes`.
void summarize_product(const CudaContext& context, const HeadTile& tile, bool is_first,
                       RowSummary* summaries, const Exponentials& stored,
                       int64_t max_scratch_bytes);

// `saved` is for the numbers' slopes, and `in_units` for the gradient.
struct ProductGradient {
  GradientInputs saved;
  const Normalizers* in_units;
  NumberSlopes* slopes;  // added to for each row, unless null
  // Unless null, a row whose target is in the tile gets what rounding added to that entry.
  float* rounding;
  RowsView<void> grad_logits;
};

// Like cross_entropy_backward and AddNumberSlopes.
void differentiate_product(const CudaContext& context, const HeadTile& tile,
                           const ProductGradient& gradient);

// A direction that all of the head's rows share cancels in the input's exact gradient, but
// multiplies the rounding errors of the logits'. Most of those are in the target's entry. This is
// copy_rows for float32 sums of the input's gradient, and takes that entry's error out. `tile`
// needs no input.
void copy_without_rounding(const CudaContext& context, const HeadTile& tile, const float* rounding,
                           const RowCopy& copy);

}  // namespace onepass::losses
