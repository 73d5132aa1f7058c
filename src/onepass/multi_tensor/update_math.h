// What both devices' update kernels share: their tables, and the step of one element around its
// rule.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <variant>

#include "onepass/multi_tensor/stochastic_rounding.h"
#include "onepass/multi_tensor/tensor_table.h"
#include "onepass/multi_tensor/update.h"

namespace onepass::multi_tensor {

// UpdateSettings, with its choices made at compile time.
template <typename ItsRule, Storage kItsStorage>
struct Update {
  using Rule = ItsRule;
  static constexpr Storage kStorage = kItsStorage;
  static constexpr int kStates = Rule::kMoments + (kStorage == Storage::kMaster ? 1 : 0);
  static_assert(kStates <= kMostStates);
  using Table = TensorTable<3 + kStates>;
  template <typename Parameter>
  using State = std::conditional_t<kStorage == Storage::kMaster, float, Parameter>;
  template <typename Parameter>
  static constexpr bool kRoundsAtRandom =
      kStorage == Storage::kStochastic && std::is_same_v<Parameter, BFloat16>;

  Rule rule;
  GradientControl gradients;
  uint64_t seed;

  template <typename Body>
  static void for_each_table(const UpdateLists& lists, const Body& body) {
    [&]<size_t... kState>(std::index_sequence<kState...>) {
      multi_tensor::for_each_table(body, lists.parameters, lists.gradients, lists.steps,
                                   lists.states[kState]...);
    }(std::make_index_sequence<kStates>{});
  }
};

// Calls `body(Update<...>{...})`, for settings that are not packed.
template <typename Body>
void with_update(const UpdateSettings& settings, const Body& body) {
  std::visit(
      [&]<typename Rule>(const Rule& rule) {
        if (settings.storage == Storage::kMaster) {
          body(Update<Rule, Storage::kMaster>{rule, settings.gradients, settings.seed});
        } else if (settings.storage == Storage::kStochastic) {
          body(Update<Rule, Storage::kStochastic>{rule, settings.gradients, settings.seed});
        } else {
          body(Update<Rule, Storage::kNearest>{rule, settings.gradients, settings.seed});
        }
      },
      settings.rule);
}

template <int kLists>
ONEPASS_INLINE float& steps_of(const TensorTable<kLists>& table, int64_t tensor) {
  return *static_cast<float*>(table.data[2][tensor]);
}

struct UpdateChunk {
  FlatView<void> parameter;
  const void* gradient;
  std::array<void*, kMostStates> states{};
  uint32_t start;  // within the tensor; it only seeds noise, so it may wrap

  template <int kLists>
  ONEPASS_INLINE UpdateChunk(const TensorTable<kLists>& table, Segment chunk)
      : parameter(table.part(0, chunk)),
        gradient(table.part(1, chunk).data),
        start(static_cast<uint32_t>(chunk.start)) {
    ONEPASS_UNROLL
    for (int list = 3; list < kLists; ++list) {
      states[list - 3] = table.part(list, chunk).data;
    }
  }
};

template <typename T, typename V>
ONEPASS_INLINE V as_stored(const V& value) {
  if constexpr (std::is_same_v<V, float>) {
    return to_float(from_float<T>(value));
  } else {
    std::array<T, V::kCount> stored;
    value.store(stored.data());
    return V::load(stored.data());
  }
}

// Whoever has set the parameter since the last step, as by loading weights, has their way.
template <typename T, typename V>
ONEPASS_INLINE V master_unless_stale(const V& master, const V& parameter) {
  return select(as_stored<T>(master) == parameter, master, parameter);
}

// One tensor's step. `steps` counts it.
template <typename Update>
class ElementStep {
 public:
  ONEPASS_INLINE ElementStep(const Update& update, float steps)
      : rule_(update.rule.at(steps)),
        factor_(update.gradients.factor()),
        noise_(update.seed, steps) {}

  // For a parameter that is stored as T.
  template <typename T, typename V, typename Bits>
  ONEPASS_INLINE void advance(V& parameter, const V& gradient,
                              std::array<V, Update::kStates>& states,
                              [[maybe_unused]] const Bits& position) const {
    const V stored = parameter;
    if constexpr (Update::kStorage == Storage::kMaster) {
      parameter = master_unless_stale<T>(states.back(), stored);
    }
    rule_(parameter, gradient * factor_, states.data());
    if constexpr (Update::kStorage == Storage::kMaster) {
      states.back() = parameter;
    } else if constexpr (Update::template kRoundsAtRandom<T>) {
      // The moments too: a decay of 0.999 is below bfloat16's rounding step. Each value takes
      // another window of the hash.
      const Bits noise = noise_(position, stored);
      parameter = round_at_random(parameter, noise >> 16);
      ONEPASS_UNROLL
      for (int state = 0; state < Update::kStates; ++state) {
        states[state] = round_at_random(states[state], state == 0 ? noise >> 8 : noise);
      }
    }
  }

 private:
  Update::Rule::Step rule_;
  float factor_;
  RoundingNoise noise_;
};

}  // namespace onepass::multi_tensor
