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

  ONEPASS_INLINE void backward(V grad_factor, V* sums) const {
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

  ONEPASS_INLINE ColourStage(const FrameConstants& frame, const Rgb<V>& pixel) : in(pixel) {
    ONEPASS_UNROLL
    for (int c = 0; c < 3; ++c) {
      mixed[c] = frame.mix[c][0] * in[0] + frame.mix[c][1] * in[1] + frame.mix[c][2] * in[2];
    }
    inverse_total = fast_reciprocal(mixed[0] + mixed[1] + mixed[2] + 1e-5F);
    rescale = (in[0] + in[1] + in[2]) * inverse_total;
  }

  [[nodiscard]] ONEPASS_INLINE Rgb<V> output() const {
    return {mixed[0] * rescale, mixed[1] * rescale, mixed[2] * rescale};
  }

  ONEPASS_INLINE Rgb<V> backward(const FrameConstants& frame, const Rgb<V>& grad, V* sums) const {
    const V grad_intensity =
        (grad[0] * mixed[0] + grad[1] * mixed[1] + grad[2] * mixed[2]) * inverse_total;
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

// Works in logarithms, so a steep toe does not underflow before the gamma lifts it again.
template <typename V>
struct ResponseStage {
  decltype(V{} < V{}) on_toe;
  V distance, base, log_base, exponent, arm, shoulder_curve, log_curve, unclipped;

  ONEPASS_INLINE ResponseStage(const Curve& curve, V value)
      : on_toe(value < curve.toe.span), distance(select(on_toe, value, 1.0F - value)) {
    const CurveArm& toe = curve.toe;
    const CurveArm& shoulder = curve.shoulder;
    base = at_least(distance * select(on_toe, toe.inverse_span, shoulder.inverse_span),
                    kSmallestNormal);
    log_base = fast_log2(base);
    exponent = select(on_toe, toe.exponent, shoulder.exponent);
    const V log_arm = exponent * log_base + select(on_toe, toe.log2_height, shoulder.log2_height);
    arm = fast_exp2(log_arm);
    // Rounding must not take the shoulder below the point where it meets the toe.
    shoulder_curve = at_least(1.0F - arm, toe.height);
    log_curve = select(on_toe, log_arm, fast_log2(shoulder_curve));
    unclipped = fast_exp2(curve.gamma * log_curve);
  }

  [[nodiscard]] ONEPASS_INLINE V output() const {
    return select(distance <= 0.0F, select(on_toe, 0.0F, 1.0F), unclipped);
  }

  ONEPASS_INLINE V backward(const Curve& curve, V grad, V* sums) const {
    // grad_log_x is the gradient with respect to the natural logarithm of x.
    const V grad_log_out = select(distance <= 0.0F, 0.0F, grad * unclipped);
    const V grad_log_curve = grad_log_out * curve.gamma;
    const V grad_log_arm =
        grad_log_curve * select(on_toe, 1.0F, -arm * fast_reciprocal(shoulder_curve));
    const auto is_flat = base <= 1e-6F;
    const V grad_log_base = select(is_flat, 0.0F, grad_log_arm * exponent);

    const V grad_exponent = grad_log_arm * log_base;
    sums[slot::kToe] = select(on_toe, sums[slot::kToe] + grad_exponent, sums[slot::kToe]);
    sums[slot::kShoulder] =
        select(on_toe, sums[slot::kShoulder], sums[slot::kShoulder] + grad_exponent);
    sums[slot::kGamma] += grad_log_out * log_curve;
    sums[slot::kHeightLogit] +=
        grad_log_arm * select(on_toe, curve.shoulder.height, -curve.toe.height);
    sums[slot::kSpanLogit] += grad_log_base * select(on_toe, -curve.shoulder.span, curve.toe.span);
    return select(is_flat, 0.0F,
                  grad_log_base * fast_reciprocal(select(on_toe, distance, -distance)));
  }
};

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
  template <typename V>
  ONEPASS_INLINE static Rgb<V> backward(const ImageConstants& constants, const Rgb<V>& pixel,
                                        const Position<V>& position, Rgb<V> grad,
                                        GradientSums<V>& sums) {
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
      sums[slot::kLogGain] += grad[0] * lit[0] + grad[1] * lit[1] + grad[2] * lit[2];
    }
    if constexpr (kHasCamera) {
      ONEPASS_UNROLL
      for (int c = 0; c < 3; ++c) {
        VignettingStage<V>(constants.channels[c].falloff, position)
            .backward(grad[c] * pixel[c] * gain(constants), of_channel(sums, c));
      }
    }
    return scaled(grad, factors);
  }

 private:
  ONEPASS_INLINE static float gain(const ImageConstants& constants) {
    return kHasFrame ? constants.frame.gain : 1.0F;
  }

  // Exposure and vignetting together.
  template <typename V>
  ONEPASS_INLINE static Rgb<V> attenuation(const ImageConstants& constants,
                                           const Position<V>& position) {
    Rgb<V> factors;
    ONEPASS_UNROLL
    for (int c = 0; c < 3; ++c) {
      factors[c] = gain(constants);
      if constexpr (kHasCamera) {
        factors[c] = factors[c] * VignettingStage<V>(constants.channels[c].falloff, position).factor;
      }
    }
    return factors;
  }

  template <typename V>
  ONEPASS_INLINE static Rgb<V> scaled(const Rgb<V>& pixel, const Rgb<V>& factors) {
    return {pixel[0] * factors[0], pixel[1] * factors[1], pixel[2] * factors[2]};
  }

  template <typename V>
  ONEPASS_INLINE static V* of_channel(GradientSums<V>& sums, int channel) {
    return &sums[slot::kFrameCount + channel * slot::kChannelCount];
  }
};

// Calls `body` with the Pipeline that an image needs.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Body>
ONEPASS_INLINE void with_pipeline(const ImageRows& rows, const Body& body) {
  if (rows.has_frame() && rows.has_camera()) {
    body(Pipeline<true, true>{});
  } else if (rows.has_camera()) {
    body(Pipeline<false, true>{});
  } else if (rows.has_frame()) {
    body(Pipeline<true, false>{});
  } else {
    body(Pipeline<false, false>{});
  }
}

}  // namespace onepass::isp
