// Passes that run inside their logits' products, for bfloat16 on Hopper. They need can_fuse_head,
// and operands whose rows start on multiples of 16 bytes.
#pragma once

#include <cstdint>

#include "onepass/distillation/divergence_program.h"
#include "onepass/distillation/pick_steps.h"
#include "onepass/distillation/top_classes.h"
#include "onepass/losses/fused_head.h"

namespace onepass::losses {

// The next function's scratch has a tile for each model, each row and each few classes.
inline constexpr int64_t kClassesPerStoredTile = 192;
inline constexpr int64_t kStoredTileBytes = 776;

// Pass::kFirst and Pass::kSecond, for a tile that has every class and no logits. It finds nothing
// for a cross-entropy, and treats every row as near its teacher.
void sum_divergence_in_products(const CudaContext& context, const DivergenceProgram& program,
                                const HeadOperands& student, const HeadOperands& teacher);

// The most scratch that the next function needs, beside a few numbers for each row.
inline constexpr int64_t kHandoverBytes = 14 << 20;

// Pass::kGradient, for a tile that has factors and no logits. The gradient is bfloat16.
void differentiate_products(const CudaContext& context, const DivergenceProgram& program,
                            const HeadOperands& student, const HeadOperands& teacher);

// find_top_classes, for a tile whose logits are not made yet. `room` is the tile's `student`. Only
// the boxes that could hold a top class are stored there.
void find_top_classes_in_product(const CudaContext& context, const TopClasses& top,
                                 const HeadOperands& operands, const RowsView<void>& room);

// The next function's scratch for each row is a byte for this many classes, and a few more.
inline constexpr int64_t kClassesPerPickingByte = 24;

// TakePicks and then SoftmaxProgram, for a tile that has every class and no logits. A rest's sum
// and its bfloat16 gradient may be measured from a level below its maximum.
void pick_in_product(const CudaContext& context, const SoftmaxProgram& program, const Picks& picks,
                     const HeadOperands& operands);

}  // namespace onepass::losses
