// The camera model's CPU loops over one segment of one image's pixels.
#pragma once

#include "onepass/core/cpu_isa.h"
#include "onepass/core/index.h"
#include "onepass/isp/apply.h"
#include "onepass/isp/image_constants.h"

namespace onepass::isp {

struct ToPhoto;
struct ToRadiance;

template <CpuIsa kIsa, typename Direction>
struct ApplyLoops {
  static void forward(const ApplyInputs& inputs, Segment segment, void* out);
  // With `skips_bad_pixels` this is the second pass of bad_pixels.h.
  static GradientSums<float> backward(const ApplyInputs& inputs, Segment segment,
                                      const ImageView& grad_out, float scale, void* grad_rgb,
                                      bool skips_bad_pixels);
};

}  // namespace onepass::isp
