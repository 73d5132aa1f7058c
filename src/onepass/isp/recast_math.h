// One pixel's way from one camera and frame to another. `V` is float or Lanes.
#pragma once

#include "onepass/isp/inverse_math.h"
#include "onepass/isp/pixel_math.h"

namespace onepass::isp {

struct RecastConstants {
  FrameConstants unmix, mix;
  // One vignetting for all channels commutes with colour, and the two stages become this one.
  bool has_one_falloff = true;
  FrameConstants remix{};
  Rgb<ChannelConstants> source;
  Rgb<Curve> target;
  // Takes each linear channel to how nearly it has clipped, from 0 to 1.
  Rgb<float> white_start{}, white_slope{};

  // Each argument has one frame and one camera. With `keeps_white`, what was white stays so: how
  // much brighter it really was is unknown, and correcting it would give grey or pink.
  ONEPASS_INLINE RecastConstants(const Tables<const float>& from, const Tables<const float>& to,
                                 bool keeps_white)
      : unmix(ToRadiance::of_frame(from, 0)), mix(ToPhoto::of_frame(to, 0)) {
    constexpr float kNearlyWhite = 0.92F;
    constexpr float kWhite = 0.99F;
    remix.gain = mix.gain / unmix.gain;
    for (int c = 0; c < 3; ++c) {
      source[c] = channel_constants(from, 0, c);
      target[c] = channel_constants(to, 0, c).curve;
      for (int k = 0; k < 3; ++k) {
        remix.mix[c][k] = dot(mix.mix[c], {unmix.mix[0][k], unmix.mix[1][k], unmix.mix[2][k]});
      }
      for (int value = 0; value < kVignettingValues; ++value) {
        has_one_falloff &= from.vignetting[c * kVignettingValues + value] == from.vignetting[value];
      }
      if (keeps_white) {
        white_start[c] = InverseResponse<float>(source[c].curve, kNearlyWhite).output();
        const float end = InverseResponse<float>(source[c].curve, kWhite).output();
        white_slope[c] = 1 / at_least(end - white_start[c], 1e-6F);
      }
    }
  }
};

// The colour stage's scale, without its 1e-5, which the two directions would nearly cancel. It is
// times gain / share too, since division is the slowest step here.
template <typename V>
ONEPASS_INLINE V scale_of(const Rgb<V>& pixel, const Rgb<V>& mixed, float gain, const V& share) {
  const V before = pixel[0] + pixel[1] + pixel[2];
  const V after = mixed[0] + mixed[1] + mixed[2];
  const auto has_ratio = V(0.0F) < before * after;
  return select(has_ratio, gain * before, gain) / select(has_ratio, share * after, share);
}

template <typename V>
ONEPASS_INLINE V share_of_light(const ChannelConstants& channel, const Position<V>& position) {
  constexpr float kLeast = 1.0F / 256;
  return at_least(at_most(VignettingStage<V>(channel.falloff, position).polynomial, 1.0F), kLeast);
}

// What happens between the two responses.
template <typename V>
ONEPASS_INLINE Rgb<V> relit(const RecastConstants& constants, const Rgb<V>& linear,
                            const Position<V>& position, bool may_be_white = true) {
  const float gain = constants.remix.gain;
  const V red = share_of_light(constants.source[0], position);
  Rgb<V> light;
  if (constants.has_one_falloff) {
    light = mixed_by(constants.remix, linear);
    light = times(light, scale_of(linear, light, gain, red));
  } else {
    const V green = share_of_light(constants.source[1], position);
    const V blue = share_of_light(constants.source[2], position);
    const Rgb<V> dim = mixed_by(constants.unmix, linear);
    const V scale = scale_of(linear, dim, gain, red * green * blue);
    // The scale goes on last, so that nothing waits for its division.
    const Rgb<V> even{dim[0] * (green * blue), dim[1] * (red * blue), dim[2] * (red * green)};
    light = mixed_by(constants.mix, even);
    light = times(light, scale * scale_of(even, light, 1.0F, V(1.0F)));
  }
  if (!may_be_white) {
    return light;
  }
  V whiteness = 1.0F;
  ONEPASS_UNROLL
  for (int c = 0; c < 3; ++c) {
    whiteness =
        at_most((linear[c] - constants.white_start[c]) * constants.white_slope[c], whiteness);
  }
  whiteness = at_least(whiteness, 0.0F);
  ONEPASS_UNROLL
  for (int c = 0; c < 3; ++c) {
    light[c] += whiteness * whiteness * at_least(linear[c] - light[c], 0.0F);
  }
  return light;
}

template <typename V>
ONEPASS_INLINE Rgb<V> recast_pixel(const RecastConstants& constants, const Rgb<V>& photo,
                                   const Position<V>& position) {
  Rgb<V> pixel;
  ONEPASS_UNROLL
  for (int c = 0; c < 3; ++c) {
    const V linear = InverseResponse<V>(constants.source[c].curve, photo[c]).output();
    pixel[c] = select(clamp_to_unit(photo[c]) == photo[c], linear, photo[c]);
  }
  pixel = relit(constants, pixel, position);
  const auto is_finite = photo[0] * 0.0F + photo[1] * 0.0F + photo[2] * 0.0F == 0.0F;
  ONEPASS_UNROLL
  for (int c = 0; c < 3; ++c) {
    const V encoded = ResponseStage<V>(constants.target[c], pixel[c]).output();
    pixel[c] =
        select(is_finite, select(clamp_to_unit(pixel[c]) == pixel[c], encoded, pixel[c]), photo[c]);
  }
  return pixel;
}

}  // namespace onepass::isp
