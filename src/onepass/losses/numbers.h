// Kernels for a loss whose numbers are given as a tensor: reading them, and their gradient. Like
// those of tokens.h, they go to run_step.
#pragma once

#include <cstdint>

#include "onepass/losses/cross_entropy.h"

namespace onepass::losses {

// As the caller gives them. Their gradient has this layout too.
struct GivenNumbers {
  float label_smoothing, z_loss, softcap, logit_scale, temperature;
};

inline constexpr float kLeastTemperature = 1e-30F;

// Dividing capped logits is the same as dividing both their scale and their cap.
ONEPASS_INLINE LossNumbers without_temperature(const GivenNumbers& given, bool is_capped) {
  return {given.label_smoothing, given.z_loss, is_capped ? given.softcap / given.temperature : 0,
          given.logit_scale / given.temperature};
}

// A number out of range makes every kept token's results NaN.
struct ReadNumbers {
  const GivenNumbers* given;
  bool is_capped;
  LossNumbers* numbers;
};

// The gradient by each of the LossNumbers.
struct NumberSlopes {
  double label_smoothing, z_loss, softcap, logit_scale;

  ONEPASS_INLINE friend NumberSlopes operator+(const NumberSlopes& a, const NumberSlopes& b) {
    return {a.label_smoothing + b.label_smoothing, a.z_loss + b.z_loss, a.softcap + b.softcap,
            a.logit_scale + b.logit_scale};
  }
};

// Adds a tile's part. It reads the logits itself: their stored gradient is rounded, and is 0 at a
// scale of 0.
struct AddNumberSlopes {
  CrossEntropyInputs inputs;
  GradientInputs saved;
  NumberSlopes* per_row;
};

struct FinishNumberSlopes {
  const NumberSlopes* per_row;
  int64_t rows;
  const GivenNumbers* given;
  bool is_capped;
  GivenNumbers* gradient;
};

}  // namespace onepass::losses
