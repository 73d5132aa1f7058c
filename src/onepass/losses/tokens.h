// Small kernels that see only tokens: choosing the rows to multiply, scaling their gradient, and
// comparing and joining vocabulary shards.
#pragma once

#include <bit>
#include <cstdint>

#include "onepass/core/context.h"
#include "onepass/losses/cross_entropy.h"

namespace onepass::losses {

// Of the tokens that are not ignored.
struct CountTokens {
  Labels labels;
  int64_t* counts;  // kCountParts of them, to be added up
};

// The GPU is idle until the host has the count, so many teams share the work.
inline constexpr int64_t kCountParts = 32;

// Gives each row of logits its token and its position in the input, or kNoToken.
struct AssignRows {
  Labels labels;
  int64_t rows;
  bool is_packed;  // the kept tokens in order; otherwise each row is the position of that number
  int64_t* tokens;
  int64_t* positions;
};

// Chooses the unit in which the logits' gradient is stored, for the products to multiply back in
// float32. The largest entry is then about 1, which bfloat16 holds exactly whatever the number of
// tokens. For float16 it is near the top of the range, so that small probabilities survive.
struct ChooseUnit {
  Labels labels;
  Upstream upstream;
  bool is_float16;
  Normalizers* normalizers;
};

// Multiplies the unit by a reduced loss's upstream gradient.
struct ScaleUnit {
  const Normalizers* normalizers;
  Upstream upstream;
  float* scale;
};

// What ranks that share a vocabulary must have alike, of all that lives on their device. The first
// three are checksums.
struct Fingerprint {
  double targets, token_weights, class_weights;
  double normalizer, label_smoothing, z_loss, softcap, logit_scale;
};

struct TakeFingerprint {
  Labels labels;
  int64_t class_weights;  // how many there are
  Fingerprint* fingerprint;
};

// What a rank believes, sent after its summaries. It is the only check in a CUDA graph's replay.
struct alignas(RowSummary) ShardNote {
  int64_t first_class, own_classes, classes, target_checksum;
};
static_assert(sizeof(ShardNote) == sizeof(RowSummary));

// Whether the shards tile the classes in order of rank, and all ranks have the same targets.
ONEPASS_INLINE bool do_shards_agree(const RowSummary* messages, int64_t tokens, int64_t ranks) {
  const auto first = std::bit_cast<ShardNote>(messages[tokens]);
  int64_t next_class = 0;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const auto note = std::bit_cast<ShardNote>(messages[rank * (tokens + 1) + tokens]);
    if (note.first_class != next_class || note.classes != first.classes ||
        note.target_checksum != first.target_checksum) {
      return false;
    }
    next_class += note.own_classes;
  }
  return next_class == first.classes;
}

struct DescribeShard {
  Labels labels;
  int64_t first_class, own_classes;
  ShardNote* note;
};

// `messages` has, from each rank, a summary per token and then a note. Unless the notes agree,
// every summary becomes NaN.
struct MergeShards {
  Labels labels;
  const RowSummary* messages;
  int64_t ranks;
  RowSummary* summaries;
};

template <typename Step>
void run_step(const CpuContext& context, const Step& step);
template <typename Step>
void run_step(const CudaContext& context, const Step& step);

}  // namespace onepass::losses
