// An optimiser's step over lists of tensors, in one pass, for any rule in update_rules.h.
#pragma once

#include <array>
#include <cstdint>

#include "onepass/core/context.h"
#include "onepass/core/scalar_math.h"
#include "onepass/multi_tensor/kernels.h"
#include "onepass/multi_tensor/update_rules.h"

namespace onepass::multi_tensor {

// How results reach a half-precision parameter. Its moments have its dtype, but for kMaster, and
// unless they are 8-bit codes.
enum class Storage : uint8_t {
  kNearest,
  kStochastic,  // for bfloat16, and for its moments too
  kMaster,      // the moments and a copy of the parameter are float32
  kLowByte,     // as kStochastic, but a byte beside the bfloat16 parameter gives it 24 bits
};

inline constexpr int kMostMoments = 3;
inline constexpr int kMostStates = kMostMoments + 1;

// This many adjacent codes share a scale.
inline constexpr int kBlockElements = 32;

// The tensors at one position match in size and order of elements, but for the step count and the
// scales. A gradient has its parameter's dtype. The dtype in a view of bytes is not read.
struct UpdateLists {
  WriteList parameters;
  ReadList gradients;
  WriteList steps;                                  // one float32 each, which the call advances
  std::array<WriteList, kMostStates> states;        // the moments, then master weights or low bytes
  std::array<WriteList, kMostMoments> scales = {};  // with codes, a byte for each block
};

// What happens to gradients as they are read. The pointers are optional, and on the device.
struct GradientControl {
  float sign = 1;
  const float* loss_scale = nullptr;  // divides them
  const float* found_inf = nullptr;   // skips the step unless it is 0
  const float* norm = nullptr;        // of all of them, after that division
  float max_norm = kInfinity;
  bool skips_non_finite_norm = false;

  [[nodiscard]] ONEPASS_INLINE bool is_skipped() const {
    return (found_inf != nullptr && *found_inf != 0) ||
           (skips_non_finite_norm && !is_finite(*norm));
  }

  [[nodiscard]] ONEPASS_INLINE float factor() const {
    const float unscaled = loss_scale != nullptr ? sign / *loss_scale : sign;
    return is_finite(max_norm) ? unscaled * at_most(max_norm / (*norm + 1e-6F), 1) : unscaled;
  }
};

struct UpdateSettings {
  UpdateRule rule;
  GradientControl gradients = {};
  Storage storage = Storage::kNearest;
  uint64_t seed = 0;
  int64_t* skipped_steps = nullptr;  // optional, on the device; a skipped call adds 1
  bool has_codes = false;            // the moments are in 8 bits: see byte_formats.h

  [[nodiscard]] bool is_packed() const { return has_codes || storage == Storage::kLowByte; }
};

void update(const CpuContext& context, const UpdateLists& lists, const UpdateSettings& settings);
void update(const CudaContext& context, const UpdateLists& lists, const UpdateSettings& settings);

}  // namespace onepass::multi_tensor
