// What a loss knows about its tokens before it sees a logit.
#pragma once

#include <cstdint>

#include "onepass/core/array_view.h"
#include "onepass/core/index.h"
#include "onepass/core/scalar_math.h"

namespace onepass::losses {

// Numbered as in ATen.
enum class Reduction : uint8_t { kNone, kMean, kSum };

struct CrossEntropyOptions {
  int64_t ignore_index = -100;
  Reduction reduction = Reduction::kMean;
  float label_smoothing = 0;
  float z_loss = 0;
  float softcap = 0;  // 0 for none
  float logit_scale = 1;
  bool is_negated = false;   // which makes the plain loss a log-probability
  bool is_detailed = false;  // also finds each token's entropy, and whether its target leads
};

// The options that training may change or learn, with the temperature divided into the last two.
struct alignas(16) LossNumbers {
  float label_smoothing, z_loss, softcap, logit_scale;
};

// Stands for a row of logits that belongs to no token, and for a token's missing position.
inline constexpr int64_t kNoToken = -1;

// A causal shift. *Positions* number the entries of all sequences. Each of them predicts the target
// `steps` further on, and those that have such a target are the *tokens*.
class Shift {
 public:
  Shift() = default;
  Shift(int64_t sequence_length, int64_t steps)
      : steps_(steps), positions_(sequence_length), tokens_(sequence_length - steps) {}

  [[nodiscard]] ONEPASS_INLINE int64_t position_of(int64_t token) const {
    return steps_ == 0 ? token : token + steps_ * tokens_.divide(token).quotient;
  }
  [[nodiscard]] ONEPASS_INLINE int64_t label_of(int64_t token) const {
    return position_of(token) + steps_;
  }
  [[nodiscard]] ONEPASS_INLINE int64_t token_at(int64_t position) const {
    const auto [sequence, step] = positions_.divide(position);
    return step + steps_ < positions_.divisor() ? position - sequence * steps_ : kNoToken;
  }

 private:
  int64_t steps_ = 0;
  Divider positions_, tokens_;  // in a sequence
};

struct Labels {
  int64_t tokens = 0;
  int64_t classes = 0;  // over all shards
  IndexView targets;    // one per position
  CrossEntropyOptions options = {};
  const float* class_weights = nullptr;
  const float* token_weights = nullptr;  // laid out like the targets
  const float* normalizer = nullptr;     // replaces the reduction's denominators
  Shift shift = {};  // NOLINT(readability-redundant-member-init): or GCC warns callers who omit it
  // On the kernel's device. They replace the options' own, whose softcap and smoothing still say
  // whether there can be any.
  const LossNumbers* stored_numbers = nullptr;

  [[nodiscard]] ONEPASS_INLINE LossNumbers numbers() const {
    return stored_numbers != nullptr ? *stored_numbers
                                     : LossNumbers{options.label_smoothing, options.z_loss,
                                                   options.softcap, options.logit_scale};
  }
  // A token of weight 0 is ignored, since multiplying by 0 would keep a NaN.
  [[nodiscard]] ONEPASS_INLINE int64_t target(int64_t token) const {
    return token == kNoToken || token_weight(token) == 0 ? options.ignore_index
                                                         : targets[shift.label_of(token)];
  }
  [[nodiscard]] ONEPASS_INLINE bool is_ignored(int64_t token) const {
    return target(token) == options.ignore_index;
  }
  [[nodiscard]] ONEPASS_INLINE bool is_class(int64_t index) const {
    return index >= 0 && index < classes;
  }
  [[nodiscard]] ONEPASS_INLINE float token_weight(int64_t token) const {
    return token_weights != nullptr ? token_weights[shift.label_of(token)] : 1.0F;
  }
  // NaN for a target out of range, which then spoils all that its token adds to.
  [[nodiscard]] ONEPASS_INLINE float target_weight(int64_t token) const {
    const int64_t index = target(token);
    if (!is_class(index)) {
      return kNaN;
    }
    return class_weights != nullptr ? class_weights[index] : 1.0F;
  }
  [[nodiscard]] ONEPASS_INLINE bool may_smooth() const { return options.label_smoothing > 0; }
  // Whether every class's weight is needed, rather than the target's alone.
  [[nodiscard]] ONEPASS_INLINE bool reads_all_weights() const {
    return class_weights != nullptr && may_smooth();
  }
};

}  // namespace onepass::losses
