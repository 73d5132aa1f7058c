// What both devices share of a step whose state is partly in bytes: 8-bit moments, the low bytes of
// 24-bit weights, or both. Elements go in blocks, since a block's codes share a scale.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <variant>

#include "onepass/multi_tensor/byte_formats.h"
#include "onepass/multi_tensor/update_math.h"

namespace onepass::multi_tensor {

static_assert(kChunkElements % kBlockElements == 0);

// UpdateSettings, with its choices made at compile time.
template <typename ItsRule, Storage kItsStorage, bool kItHasCodes>
struct PackedUpdate {
  using Rule = ItsRule;
  static constexpr Storage kStorage = kItsStorage;
  static constexpr bool kHasCodes = kItHasCodes;
  static constexpr bool kExtendsWeights =
      kStorage == Storage::kMaster || kStorage == Storage::kLowByte;
  static constexpr int kStates = Rule::kMoments + (kExtendsWeights ? 1 : 0);
  static constexpr int kScales = kHasCodes ? Rule::kMoments : 0;
  using Table = TensorTable<3 + kStates + kScales>;
  // The others never reach a kernel, and need not be compiled.
  template <typename Parameter>
  static constexpr bool kTakes =
      kStorage == Storage::kLowByte
          ? std::is_same_v<Parameter, BFloat16>
          : kStorage != Storage::kStochastic || !std::is_same_v<Parameter, Float16>;

  Rule rule;
  GradientControl gradients;
  uint64_t seed;

  // Of one element.
  ONEPASS_INLINE static constexpr int state_bytes(int state) {
    if (state < Rule::kMoments) {
      return kHasCodes ? 1 : sizeof(BFloat16);
    }
    return kStorage == Storage::kLowByte ? 1 : sizeof(float);
  }

  template <typename Body>
  static void for_each_table(const UpdateLists& lists, const Body& body) {
    [&]<size_t... kList>(std::index_sequence<kList...>) {
      multi_tensor::for_each_table(
          body, lists.parameters, lists.gradients, lists.steps,
          (kList < kStates ? lists.states[kList] : lists.scales[kList - kStates])...);
    }(std::make_index_sequence<kStates + kScales>{});
  }
};

// Calls `body(PackedUpdate<...>{...})`, for settings that are packed.
template <typename Body>
void with_packed_update(const UpdateSettings& settings, const Body& body) {
  std::visit(
      [&]<typename Rule>(const Rule& rule) {
        const auto& gradients = settings.gradients;
        if (!settings.has_codes) {
          body(PackedUpdate<Rule, Storage::kLowByte, false>{rule, gradients, settings.seed});
        } else if (settings.storage == Storage::kLowByte) {
          body(PackedUpdate<Rule, Storage::kLowByte, true>{rule, gradients, settings.seed});
        } else if (settings.storage == Storage::kMaster) {
          body(PackedUpdate<Rule, Storage::kMaster, true>{rule, gradients, settings.seed});
        } else if (settings.storage == Storage::kStochastic) {
          body(PackedUpdate<Rule, Storage::kStochastic, true>{rule, gradients, settings.seed});
        } else {
          body(PackedUpdate<Rule, Storage::kNearest, true>{rule, gradients, settings.seed});
        }
      },
      settings.rule);
}

struct PackedChunk {
  FlatView<void> parameter;
  const void* gradient;
  std::array<void*, kMostStates> states{};
  std::array<uint8_t*, kMostMoments> scales{};
  uint32_t start;  // within the tensor; it only seeds noise, so it may wrap

  template <typename Update>
  ONEPASS_INLINE PackedChunk(const Update& /*update*/, const Update::Table& table, Segment chunk)
      : parameter(table.part(0, chunk)),
        gradient(table.part(1, chunk).data),
        start(static_cast<uint32_t>(chunk.start)) {
    const auto bytes = [&](int list) {
      return static_cast<uint8_t*>(table.data[list][chunk.line]);
    };
    ONEPASS_UNROLL
    for (int state = 0; state < Update::kStates; ++state) {
      states[state] = bytes(3 + state) + chunk.start * Update::state_bytes(state);
    }
    if constexpr (Update::kHasCodes) {
      ONEPASS_UNROLL
      for (int moment = 0; moment < Update::kScales; ++moment) {
        scales[moment] = bytes(3 + Update::kStates + moment) + chunk.start / kBlockElements;
      }
    }
  }
};

// The step of one block, for a parameter that is stored as T.
//
// A `Part` is a device's way into a block: all of it on a CPU, and a thread's share on a GPU. It
// has `kCount` values of type `Value`, and elements past the tensor's end read as zero.
template <typename Update, typename T, typename Part>
class BlockStep {
 public:
  ONEPASS_INLINE BlockStep(const Update::Rule::Step& rule, float factor, const Dither& dither)
      : rule_(rule), factor_(factor), dither_(dither) {}

  ONEPASS_INLINE void advance(const PackedChunk& chunk, const Part& part) const {
    Values weights = part.load(chunk.parameter.as<T>());
    const Values gradients = part.load(static_cast<const T*>(chunk.gradient));
    Moments moments = load_moments(chunk, part);
    extend_weights(weights, chunk.states[kMoments], part);
    Words phases;
    ONEPASS_UNROLL
    for (int own = 0; own < kCount; ++own) {
      std::array<V, kMoments> own_moments;
      ONEPASS_UNROLL
      for (int moment = 0; moment < kMoments; ++moment) {
        own_moments[moment] = moments[moment][own];
      }
      rule_(weights[own], gradients[own] * factor_, own_moments.data());
      ONEPASS_UNROLL
      for (int moment = 0; moment < kMoments; ++moment) {
        moments[moment][own] = own_moments[moment];
      }
      phases[own] = dither_.phase(part.run(chunk.start, own));
    }
    store_weights(weights, chunk, part, phases);
    if constexpr (Update::kHasCodes) {
      store_codes(moments, chunk, part, phases);
    } else {
      store_halves(moments, chunk, part, phases);
    }
  }

 private:
  static constexpr int kCount = Part::kCount;
  static constexpr int kMoments = Update::Rule::kMoments;
  using V = Part::Value;
  using Bits = Part::Bits;
  using Values = std::array<V, kCount>;
  using Words = std::array<Bits, kCount>;
  using Moments = std::array<Values, kMoments>;
  using Magnitudes = std::array<uint32_t, kMoments>;

  ONEPASS_INLINE static bool is_signed(int moment) { return moment < Update::Rule::kSignedMoments; }

  // As an integer, which puts NaN above infinity.
  ONEPASS_INLINE static Bits magnitude(const V& value, int moment) {
    return std::bit_cast<Bits>(value) & (is_signed(moment) ? 0x7FFFFFFFU : 0xFFFFFFFFU);
  }

  ONEPASS_INLINE static Moments load_moments(const PackedChunk& chunk, const Part& part) {
    Moments moments;
    ONEPASS_UNROLL
    for (int moment = 0; moment < kMoments; ++moment) {
      if constexpr (Update::kHasCodes) {
        const Words codes = part.load_bytes(chunk.states[moment]);
        const uint32_t scale = part.load_scale(chunk.scales[moment]);
        ONEPASS_UNROLL
        for (int own = 0; own < kCount; ++own) {
          moments[moment][own] = is_signed(moment) ? SignedCodes(scale).decode<V>(codes[own])
                                                   : PositiveCodes(scale).decode<V>(codes[own]);
        }
      } else {
        moments[moment] = part.load(static_cast<const T*>(chunk.states[moment]));
      }
    }
    return moments;
  }

  ONEPASS_INLINE static void extend_weights(Values& weights, [[maybe_unused]] const void* extension,
                                            const Part& part) {
    if constexpr (Update::kStorage == Storage::kLowByte) {
      const Words low_bytes = part.load_bytes(extension);
      ONEPASS_UNROLL
      for (int own = 0; own < kCount; ++own) {
        weights[own] = with_low_byte(weights[own], low_bytes[own]);
      }
    } else if constexpr (Update::kStorage == Storage::kMaster) {
      const Values masters = part.load(static_cast<const float*>(extension));
      ONEPASS_UNROLL
      for (int own = 0; own < kCount; ++own) {
        weights[own] = master_unless_stale<T>(masters[own], weights[own]);
      }
    }
  }

  ONEPASS_INLINE void store_weights(Values& weights, const PackedChunk& chunk, const Part& part,
                                    [[maybe_unused]] const Words& phases) const {
    if constexpr (Update::kStorage == Storage::kLowByte) {
      Words low_bytes;
      ONEPASS_UNROLL
      for (int own = 0; own < kCount; ++own) {
        low_bytes[own] = split_off_low_byte(
            weights[own], dither_.noise<8>(Dither::kWeight, phases[own], part.place(own)));
      }
      part.store_bytes(chunk.states[kMoments], low_bytes);
    } else if constexpr (Update::kStorage == Storage::kMaster) {
      part.store(static_cast<float*>(chunk.states[kMoments]), weights);
    } else if constexpr (Update::kStorage == Storage::kStochastic && std::is_same_v<T, BFloat16>) {
      ONEPASS_UNROLL
      for (int own = 0; own < kCount; ++own) {
        weights[own] = round_at_random(
            weights[own], dither_.noise<16>(Dither::kWeight, phases[own], part.place(own)));
      }
    }
    part.store(chunk.parameter.as<T>(), weights);
  }

  // The positive moments share their noise, so that AMSGrad's maximum stays the larger.
  ONEPASS_INLINE static Dither::Stream stream_of(int moment) {
    return is_signed(moment) ? Dither::kSignedMoment : Dither::kPositiveMoment;
  }

  ONEPASS_INLINE void store_halves(Moments& moments, const PackedChunk& chunk, const Part& part,
                                   const Words& phases) const {
    ONEPASS_UNROLL
    for (int moment = 0; moment < kMoments; ++moment) {
      ONEPASS_UNROLL
      for (int own = 0; own < kCount; ++own) {
        moments[moment][own] =
            round_at_random(moments[moment][own],
                            dither_.noise<16>(stream_of(moment), phases[own], part.place(own)));
      }
      part.store(static_cast<T*>(chunk.states[moment]), moments[moment]);
    }
  }

  ONEPASS_INLINE static Magnitudes largest_in_part(const Moments& moments) {
    Magnitudes result;
    ONEPASS_UNROLL
    for (int moment = 0; moment < kMoments; ++moment) {
      Bits largest = magnitude(moments[moment][0], moment);
      ONEPASS_UNROLL
      for (int own = 1; own < kCount; ++own) {
        largest = larger(largest, magnitude(moments[moment][own], moment));
      }
      result[moment] = Part::largest_lane(largest);
    }
    return result;
  }

  // An element with a moment that no code can hold starts again, and leaves the scale to the rest.
  // All its moments do, since a mean without its mean square would throw the weight far away.
  ONEPASS_INLINE static void clear_overflows(Moments& moments) {
    ONEPASS_UNROLL
    for (int own = 0; own < kCount; ++own) {
      Bits largest{};
      ONEPASS_UNROLL
      for (int moment = 0; moment < kMoments; ++moment) {
        largest = larger(largest, magnitude(moments[moment][own], moment));
      }
      ONEPASS_UNROLL
      for (Values& values : moments) {
        values[own] = std::bit_cast<V>(
            largest < kTooLargeForCodes ? std::bit_cast<Bits>(values[own]) : Bits{});
      }
    }
  }

  ONEPASS_INLINE void store_codes(Moments& moments, const PackedChunk& chunk, const Part& part,
                                  const Words& phases) const {
    Magnitudes largest = largest_in_part(moments);
    uint32_t of_all = 0;
    ONEPASS_UNROLL
    for (const uint32_t own : largest) {
      of_all = larger(of_all, own);
    }
    if (of_all >= kTooLargeForCodes) [[unlikely]] {
      clear_overflows(moments);
      largest = largest_in_part(moments);
    }
    ONEPASS_UNROLL
    for (int moment = 0; moment < kMoments; ++moment) {
      const uint32_t scale = scale_to_hold(
          Part::largest_in_block(largest[moment]),
          is_signed(moment) ? SignedCodes::kTopExponent : PositiveCodes::kTopExponent);
      Words codes;
      ONEPASS_UNROLL
      for (int own = 0; own < kCount; ++own) {
        const V& value = moments[moment][own];
        const Bits noise = dither_.noise<24>(stream_of(moment), phases[own], part.place(own));
        codes[own] = is_signed(moment) ? SignedCodes(scale).encode(value, noise)
                                       : PositiveCodes(scale).encode(value, noise);
      }
      part.store_bytes(chunk.states[moment], codes);
      part.store_scale(chunk.scales[moment], scale);
    }
  }

  const Update::Rule::Step& rule_;
  float factor_;
  const Dither& dither_;
};

// One tensor's step. `steps` counts it.
template <typename Update>
class PackedStep {
 public:
  ONEPASS_INLINE PackedStep(const Update& update, float steps)
      : rule_(update.rule.at(steps)),
        factor_(update.gradients.factor()),
        dither_(update.seed, steps) {}

  template <typename T, typename Part>
  ONEPASS_INLINE void advance(const PackedChunk& chunk, const Part& part) const {
    BlockStep<Update, T, Part>(rule_, factor_, dither_).advance(chunk, part);
  }

 private:
  Update::Rule::Step rule_;
  float factor_;
  Dither dither_;
};

}  // namespace onepass::multi_tensor
