// The four stages undone for one pixel, forward and backward, in the manner of pixel_math.h.
// Where the camera clipped, the result is the value at which clipping starts, with no gradient.
#pragma once

#include "onepass/core/scalar_math.h"
#include "onepass/isp/image_constants.h"
#include "onepass/isp/pixel_math.h"

namespace onepass::isp {

template <typename V>
struct InverseResponse {
  decltype(V{} < V{}) on_toe, is_clipped;
  CurveArm<V> arm;
  V photo, log_curve, curve_value, rise, log_base, distance;

  ONEPASS_INLINE InverseResponse(const Curve& curve, V value)
      : photo(at_most(at_least(value, kSmallestNormal), 1.0F)),
        log_curve(fast_log2(photo) * fast_reciprocal(curve.gamma)),
        curve_value(fast_exp2(log_curve)) {
    on_toe = log_curve < choose_arm(curve, true).log2_height;
    arm = choose_arm(curve, on_toe);
    // Next to white, 1 - curve_value would cancel; the series for 1 - e^x does not.
    const V x = log_curve * kLn2;
    const V series = -x * (1.0F + x * (1.0F / 2 + x * (1.0F / 6 + x * (1.0F / 24))));
    rise = at_least(select(x < -0.03F, 1.0F - curve_value, series), kSmallestNormal);
    const V log_rise = select(on_toe, log_curve, fast_log2(rise));
    log_base = at_most((log_rise - arm.log2_height) * fast_reciprocal(arm.exponent), 0.0F);
    is_clipped = at_most(value, 1.0F - value) <= 0.0F;
    // Signed, from black or from white.
    distance = select(is_clipped, 0.0F, fast_exp2(log_base) * fast_reciprocal(arm.base_slope));
  }

  [[nodiscard]] ONEPASS_INLINE V output() const {
    // The mask decides at white itself, where a toe of full height would claim the value.
    return select(is_clipped, select(photo < 0.5F, 0.0F, 1.0F),
                  select(on_toe, distance, 1.0F + distance));
  }

  // Moving a parameter moves the radiance just enough to keep the photo, so each sum gets the
  // opposite of what ResponseStage would add for the photo's gradient.
  template <typename Sum>
  ONEPASS_INLINE V backward(const Curve& curve, V grad, Sum* sums) const {
    const V grad_log_base = -grad * distance;
    const V grad_log_rise = grad_log_base * fast_reciprocal(arm.exponent);
    const V grad_log_curve =
        select(on_toe, grad_log_rise, -grad_log_rise * curve_value * fast_reciprocal(rise));
    const V grad_log_photo = grad_log_curve * fast_reciprocal(curve.gamma);

    add_to_exponent(on_toe, grad_log_rise, log_base, sums);
    sums[slot::kGamma] += grad_log_photo * log_curve;
    sums[slot::kHeightLogit] += grad_log_rise * arm.height_rate;
    sums[slot::kSpanLogit] += grad_log_base * arm.base_rate;
    return -grad_log_photo * fast_reciprocal(photo);
  }
};

// The colour stage scales the mixed pixel by I / (T + 1e-5). With U and O the intensities of the
// unmixed pixel and of the given one, the factor r that undoes it solves U r^2 = O r + 1e-5.
template <typename V>
struct InverseColour {
  Rgb<V> unmixed;
  V rescale, rescale_by_given;

  // `frame.mix` is the inverse matrix.
  ONEPASS_INLINE InverseColour(const FrameConstants& frame, const Rgb<V>& pixel)
      : unmixed(mixed_by(frame, pixel)) {
    const V given = pixel[0] + pixel[1] + pixel[2];
    const V total = unmixed[0] + unmixed[1] + unmixed[2];
    // Black has no chromaticity, and stays black.
    const auto is_black = at_most(given * given, total * total) < 1e-30F;
    const V by_given = fast_reciprocal(select(is_black, 1.0F, given));
    const V ratio = select(is_black, 1.0F, total * by_given);
    // Below zero, no radiance gives this pixel.
    const V square = at_least(1.0F + 4e-5F * ratio * by_given, 1e-6F);
    const V root = fast_exp2(0.5F * fast_log2(square));
    rescale = (0.5F + 0.5F * root) * fast_reciprocal(ratio);
    rescale_by_given = select(is_black, 0.0F, rescale * by_given * fast_reciprocal(root));
  }

  [[nodiscard]] ONEPASS_INLINE Rgb<V> output() const { return times(unmixed, rescale); }

  template <typename Sum>
  ONEPASS_INLINE Rgb<V> backward(const FrameConstants& frame, const Rgb<V>& grad, Sum* sums) const {
    const V grad_given = dot(grad, unmixed) * rescale_by_given;
    Rgb<V> grad_in{0.0F, 0.0F, 0.0F};
    ONEPASS_UNROLL
    for (int row = 0; row < 3; ++row) {
      const V grad_unmixed = (grad[row] - grad_given) * rescale;
      ONEPASS_UNROLL
      for (int column = 0; column < 3; ++column) {
        grad_in[column] += grad_unmixed * frame.mix[row][column];
      }
    }
    ONEPASS_UNROLL
    for (int row = 0; row < 3; ++row) {
      ONEPASS_UNROLL
      for (int column = 0; column < 3; ++column) {
        sums[slot::kMix + 3 * row + column] += -grad_in[row] * unmixed[column];
      }
      grad_in[row] += grad_given;
    }
    return grad_in;
  }
};

template <bool kHasFrame, bool kHasCamera>
struct InversePipeline {
  template <typename V>
  ONEPASS_INLINE static Rgb<V> forward(const ImageConstants& constants, Rgb<V> pixel,
                                       const Position<V>& position) {
    pixel = linearised(constants, pixel);
    if constexpr (kHasFrame) {
      pixel = InverseColour<V>(constants.frame, pixel).output();
    }
    ONEPASS_UNROLL
    for (int c = 0; c < 3; ++c) {
      pixel[c] = pixel[c] * amplification(constants, c, position);
    }
    return pixel;
  }

  template <typename V, typename Sum>
  ONEPASS_INLINE static Rgb<V> backward(const ImageConstants& constants, const Rgb<V>& pixel,
                                        const Position<V>& position, Rgb<V> grad,
                                        GradientSums<Sum>& sums) {
    const Rgb<V> linear = linearised(constants, pixel);
    const InverseColour<V> colour(constants.frame, linear);
    const Rgb<V> lit = kHasFrame ? colour.output() : linear;
    ONEPASS_UNROLL
    for (int c = 0; c < 3; ++c) {
      const V factor = amplification(constants, c, position);
      grad[c] = grad[c] * factor;
      const V grad_log_gain = -grad[c] * lit[c];
      if constexpr (kHasFrame) {
        sums[slot::kLogGain] += grad_log_gain;
      }
      if constexpr (kHasCamera) {
        VignettingStage<V>(constants.channels[c].falloff, position)
            .backward(grad_log_gain * factor, of_channel(sums, c));
      }
    }
    if constexpr (kHasFrame) {
      grad = colour.backward(constants.frame, grad, sums.data());
    }
    if constexpr (kHasCamera) {
      ONEPASS_UNROLL
      for (int c = 0; c < 3; ++c) {
        const Curve& curve = constants.channels[c].curve;
        grad[c] = InverseResponse<V>(curve, pixel[c]).backward(curve, grad[c], of_channel(sums, c));
      }
    }
    return grad;
  }

 private:
  template <typename V>
  ONEPASS_INLINE static Rgb<V> linearised(const ImageConstants& constants, Rgb<V> pixel) {
    if constexpr (kHasCamera) {
      ONEPASS_UNROLL
      for (int c = 0; c < 3; ++c) {
        pixel[c] = InverseResponse<V>(constants.channels[c].curve, pixel[c]).output();
      }
    }
    return pixel;
  }

  // Undoes exposure and vignetting together. Where no light arrived, the radiance is given as 0.
  template <typename V>
  ONEPASS_INLINE static V amplification(const ImageConstants& constants, int channel,
                                        const Position<V>& position) {
    V factor = kHasFrame ? constants.frame.gain : 1.0F;
    if constexpr (kHasCamera) {
      factor = factor * VignettingStage<V>(constants.channels[channel].falloff, position).factor;
    }
    return kHasFrame || kHasCamera ? select(factor < kSmallestNormal, 0.0F, fast_reciprocal(factor))
                                   : factor;
  }
};

// The direction from photo to radiance.
struct ToRadiance {
  template <bool kHasFrame, bool kHasCamera>
  using Stages = InversePipeline<kHasFrame, kHasCamera>;

  ONEPASS_INLINE static FrameConstants of_frame(const Tables<const float>& tables, int64_t frame) {
    const auto [gain, mix] = frame_constants(tables, frame);
    const auto cofactor = [&mix = mix](int row, int column) {
      return mix[(row + 1) % 3][(column + 1) % 3] * mix[(row + 2) % 3][(column + 2) % 3] -
             mix[(row + 1) % 3][(column + 2) % 3] * mix[(row + 2) % 3][(column + 1) % 3];
    };
    const float determinant =
        mix[0][0] * cofactor(0, 0) + mix[0][1] * cofactor(0, 1) + mix[0][2] * cofactor(0, 2);
    FrameConstants inverse{gain, {}};
    ONEPASS_UNROLL
    for (int entry = 0; entry < 9; ++entry) {
      inverse.mix[entry / 3][entry % 3] = cofactor(entry % 3, entry / 3) / determinant;
    }
    return inverse;
  }
};

}  // namespace onepass::isp
