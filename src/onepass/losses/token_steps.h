// The kernels of tokens.h, written once for a team of either device.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "onepass/core/team.h"
#include "onepass/losses/number_steps.h"
#include "onepass/losses/token_math.h"
#include "onepass/losses/tokens.h"

namespace onepass::losses {

template <typename Team>
ONEPASS_TEAM_CODE void perform(const Team& team, const CountTokens& step, int64_t task) {
  const int64_t each = ceil_div(step.labels.tokens, kCountParts);
  const int64_t first = std::min(task * each, step.labels.tokens);
  const int64_t count = team.sum(std::min(each, step.labels.tokens - first), [&](int64_t index) {
    return int64_t{step.labels.is_ignored(first + index) ? 0 : 1};
  });
  team.for_each(1, [&](int64_t) { step.counts[task] = count; });
}

template <typename Team>
ONEPASS_TEAM_CODE void perform(const Team& team, const AssignRows& step, int64_t /*task*/) {
  const Labels& labels = step.labels;
  team.for_each(step.rows, [&](int64_t row) {
    step.tokens[row] = step.is_packed ? kNoToken : labels.shift.token_at(row);
    step.positions[row] = step.is_packed ? kNoToken : row;
  });
  if (step.is_packed) {
    team.for_each_chosen(
        labels.tokens, [&](int64_t token) { return !labels.is_ignored(token); },
        [&](int64_t token, int64_t row) {
          if (row < step.rows) {
            step.tokens[row] = token;
            step.positions[row] = labels.shift.position_of(token);
          }
        });
  }
}

// Adding keeps the larger of each. A NaN is passed over: it reaches the gradient by itself.
struct Peaks {
  float of_loss, of_entropy;

  ONEPASS_INLINE friend Peaks operator+(const Peaks& a, const Peaks& b) {
    return {fmaxf(a.of_loss, b.of_loss), fmaxf(a.of_entropy, b.of_entropy)};
  }
};

template <typename Team>
ONEPASS_TEAM_CODE void perform(const Team& team, const ChooseUnit& step, int64_t /*task*/) {
  const Labels& labels = step.labels;
  const LossNumbers numbers = labels.numbers();
  const Denominators denominators = team.sum(labels.tokens, [&](int64_t token) {
    if (labels.is_ignored(token)) {
      return Denominators{};
    }
    const TokenWeights weights(labels, numbers, token);
    return Denominators{weights.with_class, weights.own, 1};
  });
  const Peaks peaks = team.sum(labels.tokens, [&](int64_t token) {
    return labels.is_ignored(token)
               ? Peaks{}
               : Peaks{fabsf(step.upstream.of_loss(token) * labels.token_weight(token)),
                       fabsf(step.upstream.of_entropy(token))};
  });
  const Peaks class_weight =
      team.sum(labels.class_weights != nullptr ? labels.classes : 1, [&](int64_t index) {
        return Peaks{labels.class_weights != nullptr ? fabsf(labels.class_weights[index]) : 1, 0};
      });

  team.for_each(1, [&](int64_t) {
    const auto [on_cross_entropy, on_z_loss] = ReductionFactors(labels, denominators);
    const double slope = fabsf(numbers.logit_scale);
    const double on_labels = slope * peaks.of_loss * fabs(on_cross_entropy) * class_weight.of_loss;
    double unit = on_labels * fmaxf(1 - numbers.label_smoothing, 0.5F);
    if (step.is_float16) {
      constexpr double kLargestHalf = 65504;
      constexpr double kLogOfAnyCount = 45;  // which bounds an entropy, and lse - max
      constexpr int kRoomyExponent = 15;
      const double largest_logit = numbers.softcap > 0 ? numbers.softcap : slope * kLargestHalf;
      const double on_z = peaks.of_loss * fabs(on_z_loss) * 2 * numbers.z_loss;
      const double bound = on_labels + slope * (on_z * (largest_logit + kLogOfAnyCount) +
                                                peaks.of_entropy * kLogOfAnyCount);
      unit = unit > 0 ? unit : bound;
      unit *= exp2(ceil(log2(bound / unit)) - kRoomyExponent);
    }
    // Zero, infinite and NaN gradients need no unit, and 1 / unit must fit a float.
    unit = unit > 1e-30 && unit < 1e30 ? static_cast<float>(unit) : 1;
    *step.normalizers = {static_cast<float>(on_cross_entropy / unit),
                         static_cast<float>(on_z_loss / unit), static_cast<float>(1 / unit),
                         static_cast<float>(unit)};
  });
}

template <typename Team>
ONEPASS_TEAM_CODE void perform(const Team& team, const ScaleUnit& step, int64_t /*task*/) {
  team.for_each(1,
                [&](int64_t) { *step.scale = step.normalizers->unit * step.upstream.of_loss(0); });
}

// Of `word(index)`, in an order that matters. A double holds it exactly.
template <typename Team, typename Word>
ONEPASS_TEAM_CODE int64_t checksum_of(const Team& team, int64_t count, const Word& word) {
  const uint64_t sum = team.sum(count, [&](int64_t index) {
    constexpr uint64_t kOddMixer = 0x9E3779B97F4A7C15;
    const uint64_t mixed = (static_cast<uint64_t>(word(index)) + index * kOddMixer) * kOddMixer;
    return (mixed ^ (mixed >> 32)) * kOddMixer;
  });
  return static_cast<int64_t>(sum >> 12);
}

template <typename Team>
ONEPASS_TEAM_CODE int64_t checksum_of_targets(const Team& team, const Labels& labels) {
  return checksum_of(team, labels.tokens, [&](int64_t token) { return labels.target(token); });
}

template <typename Team>
ONEPASS_TEAM_CODE void perform(const Team& team, const TakeFingerprint& step, int64_t /*task*/) {
  const Labels& labels = step.labels;
  const int64_t targets = checksum_of_targets(team, labels);
  const int64_t token_weights = checksum_of(team, labels.tokens, [&](int64_t token) {
    return std::bit_cast<uint32_t>(labels.is_ignored(token) ? 0.0F : labels.token_weight(token));
  });
  const int64_t class_weights = checksum_of(team, step.class_weights, [&](int64_t index) {
    return std::bit_cast<uint32_t>(labels.class_weights[index]);
  });
  team.for_each(1, [&](int64_t) {
    const LossNumbers numbers = labels.numbers();
    *step.fingerprint = {static_cast<double>(targets),
                         static_cast<double>(token_weights),
                         static_cast<double>(class_weights),
                         labels.normalizer != nullptr ? *labels.normalizer : kNaN,
                         numbers.label_smoothing,
                         numbers.z_loss,
                         numbers.softcap,
                         numbers.logit_scale};
  });
}

template <typename Team>
ONEPASS_TEAM_CODE void perform(const Team& team, const DescribeShard& step, int64_t /*task*/) {
  const int64_t checksum = checksum_of_targets(team, step.labels);
  team.for_each(1, [&](int64_t) {
    *step.note = {step.first_class, step.own_classes, step.labels.classes, checksum};
  });
}

inline constexpr int kStepThreads = 512;

template <typename Team>
ONEPASS_TEAM_CODE void perform(const Team& team, const MergeShards& step, int64_t task) {
  const int64_t tokens = step.labels.tokens;
  const int64_t first = task * kStepThreads;
  const bool is_sound = do_shards_agree(step.messages, tokens, step.ranks);
  team.for_each(std::min(tokens - first, int64_t{kStepThreads}), [&](int64_t index) {
    if (const int64_t token = first + index; !step.labels.is_ignored(token)) {
      RowSummary summary = merge_all(step.labels, step.messages + token, step.ranks, tokens + 1);
      summary.exp_sum = is_sound ? summary.exp_sum : kNaN;
      step.summaries[token] = summary;
    }
  });
}

template <typename Step>
struct TeamStep {
  static constexpr int kThreads = kStepThreads;
  Step step;

  // One team sees all tokens: that is little beside the work on their logits.
  [[nodiscard]] int64_t tasks() const {
    if constexpr (std::is_same_v<Step, MergeShards>) {
      return ceil_div(step.labels.tokens, kThreads);
    } else if constexpr (std::is_same_v<Step, CountTokens>) {
      return kCountParts;
    } else if constexpr (std::is_same_v<Step, AddNumberSlopes>) {
      return step.inputs.logits.rows;
    } else {
      return 1;
    }
  }

  template <typename Team>
  ONEPASS_TEAM_CODE void operator()(const Team& team, int64_t task) const {
    perform(team, step, task);
  }
};

}  // namespace onepass::losses
