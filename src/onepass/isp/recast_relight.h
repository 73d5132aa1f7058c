// What happens between the two responses, to the light of a block of bytes.
//
// This is `relit` and then `limited`, arranged for speed. Light from bytes is never negative, which
// saves a few steps. The loops are short, because a processor overlaps the turns of a short loop
// but waits for each step of a long one.
#pragma once

#include <array>

#include "onepass/isp/recast_block.h"
#include "onepass/isp/recast_block_limits.h"
#include "onepass/isp/recast_math.h"

namespace onepass::isp::inline ONEPASS_ISA {

// A boost undoes a channel's vignetting and changes the exposure: it is the gain over the share of
// light. Along a block of a large photo, boosts follow a parabola, which takes two additions.
class Boosts {
 public:
  // Goes through the boosts at the block's ends and middle. Returns false if it misses those
  // between them, as it does in a small photo, or where the share of light meets a bound.
  ONEPASS_INLINE bool fit(const RecastConstants& constants, int channel, const Places& places) {
    constexpr float kTolerance = 1e-4F;  // about 0.01 of a level
    constexpr int kMiddle = V::kCount / 2;
    constexpr int kLast = V::kCount - 1;
    constexpr float kApart = float{kBlockPixels} / kLast;
    const V samples = V::numbers() * kApart;
    const V exact = constants.remix.gain / constants.share_of_light(channel, places.at(samples));

    const V first = exact.raw[0][0];
    const V to_middle = (V(exact.raw[0][kMiddle]) - first) * (1 / (kApart * kMiddle));
    const V to_last = (V(exact.raw[0][kLast]) - first) * (1 / (kApart * kLast));
    const V curve = (to_last - to_middle) * (1 / (kApart * (kLast - kMiddle)));
    const V slope = to_last - curve * float{kBlockPixels};
    const auto rise_to = [&](const V& pixels) { return pixels * (slope + pixels * curve); };

    constexpr auto kStride = float{V::kCount};
    value_ = first + rise_to(V::numbers());
    step_ = kStride * slope + curve * (kStride * (2.0F * V::numbers() + kStride));
    bend_ = 2 * kStride * kStride * curve;
    const V error = first + rise_to(samples) - exact;
    return !is_any((kTolerance * exact < at_least(error, -error)).raw[0]);
  }

  // For one register of pixels after another.
  ONEPASS_INLINE NarrowLanes next() {
    const V boost = value_;
    value_ += step_;
    step_ += bend_;
    return boost;
  }

 private:
  using V = NarrowLanes;
  V value_ = 1.0F, step_ = 0.0F, bend_ = 0.0F;
};

// `kFalloffs` is 1 if the channels have one vignetting, and else 3.
template <int kFalloffs>
class Relighter {
 public:
  ONEPASS_INLINE explicit Relighter(const RecastConstants& constants) : constants_(&constants) {
    for (int c = 0; c < 3; ++c) {
      for (int from = 0; from < 3; ++from) {
        first_mix_[c][from] = (kFalloffs == 1 ? constants.remix : constants.unmix).mix[c][from];
        second_mix_[c][from] = constants.mix.mix[c][from];
      }
      is_weighted_ |= constants.weights[c] != 1;
    }
  }

  // Call this before a block's light is looked up, which then hides the wait for its divisions.
  ONEPASS_INLINE void move_to(const Places& places) {
    places_ = places;
    do_boosts_fit_ = true;
    ONEPASS_UNROLL
    for (int c = 0; c < kFalloffs; ++c) {
      do_boosts_fit_ &= boosts_[c].fit(*constants_, c, places);
    }
  }

  ONEPASS_INLINE void relight(const Block& linear, Block& light, int count) const {
    if (is_weighted_) {
      mix<true>(linear, light, count);
    } else {
      mix<false>(linear, light, count);
    }
    if (constants_->has_limits) {
      limit(constants_->limits, linear, light, count);
    }
  }

 private:
  using V = NarrowLanes;

  ONEPASS_INLINE static Rgb<V> mixed(const Rgb<Rgb<V>>& matrix, const Rgb<V>& pixel) {
    return {dot(matrix[0], pixel), dot(matrix[1], pixel), dot(matrix[2], pixel)};
  }

  ONEPASS_INLINE static V sum(const Rgb<V>& pixel) { return pixel[0] + pixel[1] + pixel[2]; }

  // Multiplications set the pace here, and in sRGB an intensity needs none.
  template <bool kIsWeighted>
  [[nodiscard]] ONEPASS_INLINE V intensity(const Rgb<V>& pixel) const {
    return kIsWeighted ? constants_->intensity(pixel) : sum(pixel);
  }

  template <bool kIsWeighted>
  ONEPASS_INLINE void mix(const Block& linear, Block& light, int count) const {
    // Each pixel's scale waits as a fraction, since one division is enough.
    alignas(64) Plane aboves;
    alignas(64) Plane belows;
    auto boosts = do_boosts_fit_ ? boosts_ : std::array<Boosts, kFalloffs>();
    for (int pixel = 0; pixel < count; pixel += V::kCount) {
      const Rgb<V> before = load<V>(linear, pixel);
      Rgb<V> after = mixed(first_mix_, before);
      V above = intensity<kIsWeighted>(before);
      if constexpr (kFalloffs == 1) {
        above = above * boosts[0].next();
        intensity<kIsWeighted>(after).store(&belows[pixel]);
      } else {
        sum(after).store(&belows[pixel]);
        ONEPASS_UNROLL
        for (int c = 0; c < 3; ++c) {
          after[c] = after[c] * boosts[c].next();
        }
      }
      above.store(&aboves[pixel]);
      store(after, light, pixel);
    }
    for (int c = 0; c < kFalloffs && !do_boosts_fit_; ++c) {
      boost_exactly(c, kFalloffs == 1 ? aboves : light[c], count);
    }
    for (int pixel = 0; pixel < count; pixel += V::kCount) {
      Rgb<V> after = load<V>(light, pixel);
      V above = V::load(&aboves[pixel]);
      V below = V::load(&belows[pixel]);
      if constexpr (kFalloffs == 3) {
        above = above * sum(after);
        after = mixed(second_mix_, after);
        below = below * intensity<kIsWeighted>(after);
      }
      store(times(after, above / at_least(below, 1e-30F)), light, pixel);
    }
  }

  ONEPASS_INLINE void boost_exactly(int channel, Plane& values, int count) const {
    for (int pixel = 0; pixel < count; pixel += Run::kCount) {
      const Run share = constants_->share_of_light(channel, places_.of_run(pixel));
      (Run::load(&values[pixel]) * constants_->remix.gain / share).store(&values[pixel]);
    }
  }

  Rgb<Rgb<V>> first_mix_, second_mix_;
  std::array<Boosts, kFalloffs> boosts_;
  const RecastConstants* constants_;
  Places places_;
  bool is_weighted_ = false;
  bool do_boosts_fit_ = false;
};

}  // namespace onepass::isp::inline ONEPASS_ISA
