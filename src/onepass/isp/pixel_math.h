// The four stages for one pixel, forward and backward. `V` is float on a GPU and Lanes on a CPU.
// Backward recomputes the forward values: that costs less than reading them from memory.
#pragma once

#include <array>

#include "onepass/core/scalar_math.h"
#include "onepass/isp/image_constants.h"

namespace onepass::isp {

template <typename V>
using Position = std::array<V, 2>;

template <typename V>
ONEPASS_INLINE Rgb<V> mixed_by(const FrameConstants& frame, const Rgb<V>& pixel) {
  Rgb<V> mixed;
  ONEPASS_UNROLL
  for (int c = 0; c < 3; ++c) {
    mixed[c] = frame.mix[c][0] * pixel[0] + frame.mix[c][1] * pixel[1] + frame.mix[c][2] * pixel[2];
  }
  return mixed;
}

template <typename V>
ONEPASS_INLINE Rgb<V> times(const Rgb<V>& pixel, const V& factor) {
  return {pixel[0] * factor, pixel[1] * factor, pixel[2] * factor};
}

template <typename V>
ONEPASS_INLINE V dot(const Rgb<V>& a, const Rgb<V>& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
}

template <typename V>
struct VignettingStage {
  V dx, dy, radius2, polynomial, slope, factor;

  ONEPASS_INLINE VignettingStage(const Falloff& falloff, const Position<V>& position)
      : dx(position[0] - falloff.centre_x),
        dy(position[1] - falloff.centre_y),
        radius2(dx * dx + dy * dy) {
    const V inner = falloff.alpha2 + radius2 * falloff.alpha3;
    const V outer = falloff.alpha1 + radius2 * inner;
    polynomial = 1.0F + radius2 * outer;
    slope = outer + radius2 * (inner + radius2 * falloff.alpha3);
    factor = clamp_to_unit(polynomial);
  }

  template <typename Sum>
  ONEPASS_INLINE void backward(V grad_factor, Sum* sums) const {
    // The gradient passes at exactly 0 and 1, because training starts at 1.
    const V grad = select(factor == polynomial, grad_factor, 0.0F);
    const V grad_radius2 = grad * slope;
    const V first = grad * radius2;
    const V second = first * radius2;
    sums[slot::kCentreX] += grad_radius2 * dx;
    sums[slot::kCentreY] += grad_radius2 * dy;
    sums[slot::kAlpha1] += first;
    sums[slot::kAlpha2] += second;
    sums[slot::kAlpha3] += second * radius2;
  }
};

template <typename V>
struct ColourStage {
  Rgb<V> in, mixed;
  V inverse_total, rescale;

  ONEPASS_INLINE ColourStage(const FrameConstants& frame, const Rgb<V>& pixel)
      : in(pixel), mixed(mixed_by(frame, pixel)) {
    inverse_total = fast_reciprocal(mixed[0] + mixed[1] + mixed[2] + 1e-5F);
    rescale = (in[0] + in[1] + in[2]) * inverse_total;
  }

  [[nodiscard]] ONEPASS_INLINE Rgb<V> output() const { return times(mixed, rescale); }

  template <typename Sum>
  ONEPASS_INLINE Rgb<V> backward(const FrameConstants& frame, const Rgb<V>& grad, Sum* sums) const {
    const V grad_intensity = dot(grad, mixed) * inverse_total;
    Rgb<V> grad_in{grad_intensity, grad_intensity, grad_intensity};
    ONEPASS_UNROLL
    for (int row = 0; row < 3; ++row) {
      const V grad_mixed = (grad[row] - grad_intensity) * rescale;
      ONEPASS_UNROLL
      for (int column = 0; column < 3; ++column) {
        sums[slot::kMix + 3 * row + column] += grad_mixed * in[column];
        grad_in[column] += grad_mixed * frame.mix[row][column];
      }
    }
    return grad_in;
  }
};

// On a GPU the curve is in shared memory, and one indexed load replaces six selects.
ONEPASS_INLINE CurveArm<float> choose_arm(const Curve& curve, bool on_toe) {
  return curve.arms[on_toe ? 1 : 0];
}

template <typename Mask>
ONEPASS_INLINE auto choose_arm(const Curve& curve, Mask on_toe) {
  const auto& [shoulder, toe] = curve.arms;
  return CurveArm<decltype(select(on_toe, 0.0F, 0.0F))>{
      select(on_toe, toe.base_slope, shoulder.base_slope),
      select(on_toe, 0.0F, shoulder.base_offset),
      select(on_toe, toe.exponent, shoulder.exponent),
      select(on_toe, toe.log2_height, shoulder.log2_height),
      select(on_toe, toe.height_rate, shoulder.height_rate),
      select(on_toe, toe.base_rate, shoulder.base_rate)};
}

// On a GPU this is two predicated instructions, and no select.
ONEPASS_INLINE void add_to_exponent(bool on_toe, float grad_log_rise, float log_base, float* sums) {
  if (on_toe) {
    sums[slot::kToe] += grad_log_rise * log_base;
  } else {
    sums[slot::kShoulder] += grad_log_rise * log_base;
  }
}

template <typename Mask, typename V, typename Sum>
ONEPASS_INLINE void add_to_exponent(Mask on_toe, V grad_log_rise, V log_base, Sum* sums) {
  const V term = grad_log_rise * log_base;
  sums[slot::kToe] += select(on_toe, term, 0.0F);
  sums[slot::kShoulder] += select(on_toe, 0.0F, term);
}

// Works in logarithms, so a steep toe does not underflow before the gamma lifts it again.
template <typename V>
struct ResponseStage {
  decltype(V{} < V{}) on_toe, is_clipped;
  CurveArm<V> arm;
  V base, log_base, rise, shoulder_curve, log_curve, unclipped;

  ONEPASS_INLINE ResponseStage(const Curve& curve, V value)
      : on_toe(value < curve.toe_span), arm(choose_arm(curve, on_toe)) {
    base = value * arm.base_slope + arm.base_offset;
    is_clipped = base <= 0.0F;
    base = at_least(base, kSmallestNormal);
    log_base = fast_log2(base);
    const V log_rise = arm.exponent * log_base + arm.log2_height;
    rise = fast_exp2(log_rise);
    // Rounding must not take the shoulder below the point where it meets the toe.
    shoulder_curve = at_least(1.0F - rise, curve.toe_height);
    log_curve = select(on_toe, log_rise, fast_log2(shoulder_curve));
    unclipped = fast_exp2(curve.gamma * log_curve);
  }

  [[nodiscard]] ONEPASS_INLINE V output() const {
    return select(is_clipped, select(on_toe, 0.0F, 1.0F), unclipped);
  }

  template <typename Sum>
  ONEPASS_INLINE V backward(const Curve& curve, V grad, Sum* sums) const {
    // grad_log_x is the gradient with respect to the natural logarithm of x.
    const V grad_log_out = select(is_clipped, 0.0F, grad * unclipped);
    const V grad_log_curve = grad_log_out * curve.gamma;
    const V grad_log_rise =
        select(on_toe, grad_log_curve, grad_log_curve * rise * -fast_reciprocal(shoulder_curve));
    const V grad_log_base = select(base <= 1e-6F, 0.0F, grad_log_rise * arm.exponent);

    add_to_exponent(on_toe, grad_log_rise, log_base, sums);
    sums[slot::kGamma] += grad_log_out * log_curve;
    sums[slot::kHeightLogit] += grad_log_rise * arm.height_rate;
    sums[slot::kSpanLogit] += grad_log_base * arm.base_rate;
    return grad_log_base * fast_reciprocal(base) * arm.base_slope;
  }
};

template <typename Sum>
ONEPASS_INLINE Sum* of_channel(GradientSums<Sum>& sums, int channel) {
  return &sums[slot::kFrameCount + channel * slot::kChannelCount];
}

// In both directions, backward leaves the exposure's gain out of vignetting's sums, since all of an
// image's pixels share it. This puts it in, after the last of them.
ONEPASS_INLINE void include_gain(const ImageRows& rows, const ImageConstants& constants,
                                 GradientSums<float>& sums) {
  const float gain = rows.has_frame() ? constants.frame.gain : 1.0F;
  ONEPASS_UNROLL
  for (int c = 0; c < 3; ++c) {
    ONEPASS_UNROLL
    for (int value = 0; value < kVignettingValues; ++value) {
      of_channel(sums, c)[value] *= gain;
    }
  }
}

// Which stages run is fixed at compile time, so the loop over pixels has no branch.
template <bool kHasFrame, bool kHasCamera>
struct Pipeline {
  template <typename V>
  ONEPASS_INLINE static Rgb<V> forward(const ImageConstants& constants, Rgb<V> pixel,
                                       const Position<V>& position) {
    pixel = scaled(pixel, attenuation(constants, position));
    if constexpr (kHasFrame) {
      pixel = ColourStage<V>(constants.frame, pixel).output();
    }
    if constexpr (kHasCamera) {
      ONEPASS_UNROLL
      for (int c = 0; c < 3; ++c) {
        pixel[c] = ResponseStage<V>(constants.channels[c].curve, pixel[c]).output();
      }
    }
    return pixel;
  }

  // Returns the pixel's gradient and adds its share to `sums`. A black pixel with no upstream
  // gradient adds exactly nothing, so callers pad with those.
  template <typename V, typename Sum>
  ONEPASS_INLINE static Rgb<V> backward(const ImageConstants& constants, const Rgb<V>& pixel,
                                        const Position<V>& position, Rgb<V> grad,
                                        GradientSums<Sum>& sums) {
    const Rgb<V> factors = attenuation(constants, position);
    const Rgb<V> lit = scaled(pixel, factors);
    const ColourStage<V> colour(constants.frame, lit);
    if constexpr (kHasCamera) {
      const Rgb<V> linear = kHasFrame ? colour.output() : lit;
      ONEPASS_UNROLL
      for (int c = 0; c < 3; ++c) {
        const Curve& curve = constants.channels[c].curve;
        grad[c] = ResponseStage<V>(curve, linear[c]).backward(curve, grad[c], of_channel(sums, c));
      }
    }
    if constexpr (kHasFrame) {
      grad = colour.backward(constants.frame, grad, sums.data());
      sums[slot::kLogGain] += dot(grad, lit);
    }
    if constexpr (kHasCamera) {
      ONEPASS_UNROLL
      for (int c = 0; c < 3; ++c) {
        VignettingStage<V>(constants.channels[c].falloff, position)
            .backward(grad[c] * pixel[c], of_channel(sums, c));
      }
    }
    return scaled(grad, factors);
  }

 private:
  // Exposure and vignetting together.
  template <typename V>
  ONEPASS_INLINE static Rgb<V> attenuation(const ImageConstants& constants,
                                           const Position<V>& position) {
    Rgb<V> factors;
    ONEPASS_UNROLL
    for (int c = 0; c < 3; ++c) {
      factors[c] = kHasFrame ? constants.frame.gain : 1.0F;
      if constexpr (kHasCamera) {
        factors[c] =
            factors[c] * VignettingStage<V>(constants.channels[c].falloff, position).factor;
      }
    }
    return factors;
  }

  template <typename V>
  ONEPASS_INLINE static Rgb<V> scaled(const Rgb<V>& pixel, const Rgb<V>& factors) {
    return {pixel[0] * factors[0], pixel[1] * factors[1], pixel[2] * factors[2]};
  }
};

// What the kernels need to know of the direction from radiance to photo.
struct ToPhoto {
  template <bool kHasFrame, bool kHasCamera>
  using Stages = Pipeline<kHasFrame, kHasCamera>;

  ONEPASS_INLINE static FrameConstants of_frame(const Tables<const float>& tables, int64_t frame) {
    return frame_constants(tables, frame);
  }
};

// Calls `body` with the stages that an image needs. With the branches in this order, nvcc puts the
// full pipeline's code first. An H100 takes 3 us longer to reach code past a kernel's first 64 KiB.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Direction, typename Body>
ONEPASS_INLINE void with_pipeline(bool has_frame, bool has_camera, const Body& body) {
  if (!has_camera) {
    if (!has_frame) {
      body(typename Direction::template Stages<false, false>{});
    } else {
      body(typename Direction::template Stages<true, false>{});
    }
  } else if (!has_frame) {
    body(typename Direction::template Stages<false, true>{});
  } else {
    body(typename Direction::template Stages<true, true>{});
  }
}

}  // namespace onepass::isp
