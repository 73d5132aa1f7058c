// One pixel's way from one camera and frame to another. `V` is float or Lanes.
#pragma once

#include "onepass/isp/inverse_math.h"
#include "onepass/isp/pixel_math.h"
#include "onepass/isp/recast_limits.h"

namespace onepass::isp {

using Matrix = Rgb<Rgb<float>>;  // [output channel][input channel]

inline constexpr Matrix kIdentity{{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}};

ONEPASS_INLINE Matrix product(const Matrix& second, const Matrix& first) {
  Matrix both{};
  for (int row = 0; row < 3; ++row) {
    for (int column = 0; column < 3; ++column) {
      both[row][column] = dot(second[row], {first[0][column], first[1][column], first[2][column]});
    }
  }
  return both;
}

// What a recast should know of the photo itself.
struct PhotoTraits {
  // Between its primaries and those in which the looks' colours are given. The responses work in
  // its own, so a colour outside the others' gamut is not clipped.
  Matrix to_shared = kIdentity, from_shared = kIdentity;
  BlackLevel black;
  float ceiling = kLowestCeiling;
  // Vignetting is taken to pass at least this much of the light.
  float least_share = 1.0F / 256;
};

struct RecastConstants {
  FrameConstants unmix, mix;
  // One vignetting for all channels commutes with colour, and the two stages become this one.
  bool has_one_falloff = true;
  FrameConstants remix{};
  Rgb<ChannelConstants> source;
  Rgb<Curve> target;
  // What each of the photo's channels adds to the intensity, which a change of colour keeps.
  Rgb<float> weights{};
  float least_share;
  bool has_limits;
  RecastLimits limits;

  // `from` and `to` each have one frame and one camera. Without `has_limits` the result is the
  // camera models' own, which suits linear light and nothing that can clip.
  ONEPASS_INLINE RecastConstants(const Tables<const float>& from, const Tables<const float>& to,
                                 bool has_limits, const PhotoTraits& photo = {})
      : unmix(ToRadiance::of_frame(from, 0)),
        mix(ToPhoto::of_frame(to, 0)),
        least_share(photo.least_share),
        has_limits(has_limits) {
    unmix.mix = product(unmix.mix, photo.to_shared);
    mix.mix = product(photo.from_shared, mix.mix);
    remix = {mix.gain / unmix.gain, product(mix.mix, unmix.mix)};
    for (int c = 0; c < 3; ++c) {
      source[c] = channel_constants(from, 0, c);
      target[c] = channel_constants(to, 0, c).curve;
      weights[c] = photo.to_shared[0][c] + photo.to_shared[1][c] + photo.to_shared[2][c];
      for (int value = 0; value < kVignettingValues; ++value) {
        has_one_falloff &= from.vignetting[c * kVignettingValues + value] == from.vignetting[value];
      }
    }
    limits = RecastLimits(source[1].curve, target[1], remix.gain, photo.ceiling, photo.black);
  }

  template <typename V>
  [[nodiscard]] ONEPASS_INLINE V intensity(const Rgb<V>& pixel) const {
    return weights[0] * pixel[0] + weights[1] * pixel[1] + weights[2] * pixel[2];
  }

  template <typename V>
  [[nodiscard]] ONEPASS_INLINE V share_of_light(int channel, const Position<V>& position) const {
    const V share = VignettingStage<V>(source[channel].falloff, position).polynomial;
    return at_least(at_most(share, 1.0F), least_share);
  }
};

// The colour stage's scale, from the intensities around it, without its 1e-5, which the two
// directions would nearly cancel. It is times gain / share too, since division is the slowest step.
template <typename V>
ONEPASS_INLINE V scale_of(const V& before, const V& after, float gain, const V& share) {
  const auto has_ratio = V(0.0F) < before * after;
  return select(has_ratio, gain * before, gain) / select(has_ratio, share * after, share);
}

// What the camera models do between the two responses, with one vignetting for all channels.
template <typename V>
ONEPASS_INLINE Rgb<V> relit(const RecastConstants& constants, const Rgb<V>& linear,
                            const V& share) {
  const Rgb<V> light = mixed_by(constants.remix, linear);
  return times(light, scale_of(constants.intensity(linear), constants.intensity(light),
                               constants.remix.gain, share));
}

// The same with one for each.
template <typename V>
ONEPASS_INLINE Rgb<V> relit(const RecastConstants& constants, const Rgb<V>& linear,
                            const Rgb<V>& shares) {
  const auto& [red, green, blue] = shares;
  const Rgb<V> dim = mixed_by(constants.unmix, linear);
  // The scale goes on last, so that nothing waits for its division.
  const Rgb<V> even{dim[0] * (green * blue), dim[1] * (red * blue), dim[2] * (red * green)};
  const Rgb<V> light = mixed_by(constants.mix, even);
  // In two steps, since a product of two intensities could overflow.
  const V unmixing = scale_of(constants.intensity(linear), dim[0] + dim[1] + dim[2],
                              constants.remix.gain, red * (green * blue));
  const V mixing = scale_of(even[0] + even[1] + even[2], constants.intensity(light), 1.0F, V(1.0F));
  return times(light, unmixing * mixing);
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
  const auto share = [&](int channel) { return constants.share_of_light(channel, position); };
  const Rgb<V> light = constants.has_one_falloff
                           ? relit(constants, pixel, share(0))
                           : relit(constants, pixel, Rgb<V>{share(0), share(1), share(2)});
  pixel = constants.has_limits ? constants.limits.limited(pixel, light) : light;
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
