// What a recast does near white and near black, where a photo's values say little about the light.
// It scales a pixel's three channels together, or takes back part of the change of colour, so
// it brings in no hue. `V` is float or Lanes. docs/photo-look.md describes each rule.
#pragma once

#include "onepass/isp/inverse_math.h"
#include "onepass/isp/pixel_math.h"

namespace onepass::isp {

// In a photo's values, from 0 to 1.
struct BlackLevel {
  float noise = 0;     // nothing this dark is brightened
  float surround = 0;  // nor is anything this dark darkened
};

// Brightened highlights stay under a line that runs from this value, for black, to nearly white.
// With the lowest, they keep about two fifths of their contrast in a photo that is a stop too dark.
inline constexpr float kLowestCeiling = 202.0F / 255;

// Goes from 0 to 1 between two amounts of light. It stays at 0 if they are the same.
struct Ramp {
  float slope = 0, offset = 0;

  ONEPASS_INLINE static Ramp between(float start, float end) {
    const float slope = fabsf(end - start) < 1e-12F ? 0 : 1 / (end - start);
    return {slope, -start * slope};
  }

  template <typename V>
  ONEPASS_INLINE V operator()(const V& light) const {
    return light * slope + offset;
  }
};

template <typename V>
ONEPASS_INLINE V strongest(const Rgb<V>& pixel) {
  return at_least(at_least(pixel[0], pixel[1]), pixel[2]);
}

// All in linear light. A pixel is measured by its strongest channel.
struct RecastLimits {
  // A pixel stays under a line from `ceiling` at black. From `clipped` on, it gets no brighter.
  float ceiling = 0, slope = 1, clipped = 1, clipped_slope = 1, by_clipped_range = 1, rounding = 0;
  // The gain that leaves a nearly white value no brighter, since the two responses may differ.
  float top = 1;
  // The share of the light above `clipped` that a plain gamma would not have there.
  float shoulder_share = 0;
  // Of the sum of the channels, any channel, the middle channel and the strongest channel.
  Ramp whiteness, clipping, paleness, blackness;
  // For skipping the rules. Those near black do nothing to a pixel that ends up under the first of
  // these lines, each a function of the pixel as it was. Those near white do nothing to one that
  // was under `bright`, and ends up under either of the other two.
  Ramp over_noise, under_corner, under_narrow_corner;
  float bright = 0;
  float by_noise_squared = 0, surround = 0;
  // The gain that leaves black's value as it is, since the two responses may differ.
  float black_gain = 1;

  RecastLimits() = default;

  ONEPASS_INLINE RecastLimits(const Curve& source, const Curve& target, float gain,
                              float ceiling_value, const BlackLevel& black) {
    constexpr float kPale = 190.0F / 255;
    constexpr float kNearlyWhite = 215.0F / 255;
    constexpr float kNearlyClipped = 225.0F / 255;
    // JPEG's ringing spreads a clipped value over the few levels below white.
    constexpr float kClipped = 250.0F / 255;
    // Beside two clipped channels, the third counts as white from here.
    constexpr float kWhiteBesideTwo = 236.0F / 255;
    const auto light = [](const Curve& curve, float value) {
      return at_least(InverseResponse<float>(curve, value).output(), 1e-12F);
    };
    clipped = light(source, kClipped);
    ceiling = light(target, ceiling_value);
    const float clipped_after = light(target, kClipped);
    slope = (clipped_after - ceiling) / clipped;
    by_clipped_range = 1 / at_least(1 - clipped, 1e-6F);
    clipped_slope = (1 - clipped_after) * by_clipped_range;
    top = at_most(clipped_after / clipped, 1.0F);
    constexpr float kPlainRise = 0.045F;  // of the light, from kClipped to white
    shoulder_share = 1 - kPlainRise * clipped / at_least(1 - clipped, kPlainRise * clipped);
    rounding = 0.4F * light(target, kLowestCeiling);
    // The more a photo is darkened, the sooner its run to white starts, so that on average it takes
    // no more than three levels for one.
    const float darkened =
        ResponseStage<float>(target, gain * light(source, kNearlyWhite)).output();
    bright = light(
        source, 2 * kClipped / at_least(3 - darkened / kNearlyWhite, 2 * kClipped / kNearlyWhite));
    whiteness = Ramp::between(3 * bright, 2 * clipped + light(source, kWhiteBesideTwo));
    paleness = Ramp::between(light(source, kPale), light(source, kNearlyClipped));
    clipping = Ramp::between(light(source, kNearlyClipped), clipped);

    const float level = at_least(black.noise, black.surround);
    const float noise = light(source, level);
    const float dark = light(source, 2 * level);
    blackness = Ramp::between(dark, noise);
    by_noise_squared = 1 / (noise * noise);
    black_gain = light(target, level) / noise;
    surround = black.surround > 0 ? light(source, black.surround) : 0;

    // This is as steep as the noise's limit is at `dark`. A surround has a part in every pixel.
    const float rise = 3 * black_gain * dark * dark * by_noise_squared;
    over_noise = surround > 0 ? Ramp{0, -1} : Ramp{rise, -rise * dark};
    under_corner = {slope, ceiling - rounding};
    under_narrow_corner = {(slope + top) / 2, ceiling / 2};
  }

  // `light` is what the camera models make of the photo's `linear`.
  template <bool kHasHighlights = true, typename V>
  [[nodiscard]] ONEPASS_INLINE Rgb<V> limited(const Rgb<V>& linear, Rgb<V> light) const {
    constexpr float kLeast = 1e-15F;
    const V before = at_least(strongest(linear), kLeast);
    const auto& [red, green, blue] = linear;
    const V middle = at_least(at_most(red, green), at_most(at_least(red, green), blue));
    if constexpr (kHasHighlights) {
      light = without_ringing(linear, held_up(linear, light, middle), before);
    }
    const V after = at_least(strongest(light), kLeast);

    // The gain that is allowed grows with the signal's distance from the noise.
    const V kept = before * black_gain;
    V wanted = at_most(after, kept * at_least(before * before * by_noise_squared, 1.0F));
    const V by_both = 1.0F / (before * after);
    const V by_before = by_both * after;
    if (surround > 0) {
      wanted += at_least(kept - after, 0.0F) * at_most(by_before * surround, 1.0F);
    }

    // A pixel's hue is unknown once all its channels are lost in noise, or two have clipped.
    V unknown = clamp_to_unit(blackness(before));
    if constexpr (kHasHighlights) {
      const V two_clipped = clamp_to_unit(clipping(middle));
      wanted = faded(linear, before, two_clipped, rolled_off(before, after, wanted));
      unknown = at_least(two_clipped, unknown);
    }
    const V of_linear = unknown * wanted * by_before;
    const V of_light = (1.0F - unknown) * wanted * (by_both * before);
    return {linear[0] * of_linear + light[0] * of_light,
            linear[1] * of_linear + light[1] * of_light,
            linear[2] * of_linear + light[2] * of_light};
  }

 private:
  // The paler a pixel is, the further past white its clipped channel probably was. A change of
  // colour would not have brought that channel down, so it follows the pixel's gain instead.
  template <typename V>
  [[nodiscard]] ONEPASS_INLINE Rgb<V> held_up(const Rgb<V>& linear, Rgb<V> light,
                                              const V& middle) const {
    const V gain =
        (light[0] + light[1] + light[2]) / at_least(linear[0] + linear[1] + linear[2], 1e-15F);
    const V pale = clamp_to_unit(paleness(middle));
    ONEPASS_UNROLL
    for (int c = 0; c < 3; ++c) {
      const V lost = at_least(gain * linear[c] - light[c], 0.0F);
      light[c] += pale * clamp_to_unit(clipping(linear[c])) * lost;
    }
    return light;
  }

  // A long shoulder turns the ringing in a clipped channel into large steps of light, which would
  // show once the pixel is darkened.
  template <typename V>
  [[nodiscard]] ONEPASS_INLINE Rgb<V> without_ringing(const Rgb<V>& linear, Rgb<V> light,
                                                      const V& before) const {
    const V gain = strongest(light) / before;
    const V damping = gain * shoulder_share * at_least(1.0F - gain, 0.0F);
    ONEPASS_UNROLL
    for (int c = 0; c < 3; ++c) {
      const V ringing = linear[c] - at_most(linear[c], clipped);
      light[c] = at_least(light[c] - damping * ringing, 0.5F * light[c]);
    }
    return light;
  }

  // The lesser of `wanted` and the ceiling, with the corner rounded. With no gain there is no
  // corner.
  template <typename V>
  [[nodiscard]] ONEPASS_INLINE V rolled_off(const V& before, const V& after,
                                            const V& wanted) const {
    const V gained = at_least(after - before * top, 1e-9F);
    // Its last part sags, or compression would push values that were just below white into it.
    const V over = at_least(before - clipped, 0.0F);
    const V part = over * by_clipped_range;
    const V sag = at_most(over * clipped_slope * (1.0F - part * part * part), 2.0F * gained);
    const V limit = before * slope + ceiling + over * (clipped_slope - slope) - sag;
    const V width = at_most(gained, rounding);
    const V lesser = at_most(wanted, limit);
    const V nearness = at_least(width + lesser - at_least(wanted, limit), 0.0F);
    return lesser - nearness * nearness / (4.0F * width);
  }

  // How much brighter than white the scene was is unknown, so darkening fades out towards it.
  template <typename V>
  [[nodiscard]] ONEPASS_INLINE V faded(const Rgb<V>& linear, const V& before, const V& two_clipped,
                                       const V& wanted) const {
    const V sum =
        at_most(linear[0], clipped) + at_most(linear[1], clipped) + at_most(linear[2], clipped);
    V white = clamp_to_unit(whiteness(sum));
    white = white * white;
    const V kept_level = at_most(before, clipped) * top;
    const V unfaded = kept_level + white * two_clipped * (before - kept_level);
    return wanted + white * at_least(unfaded - wanted, 0.0F);
  }
};

}  // namespace onepass::isp
