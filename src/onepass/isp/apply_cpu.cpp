// Spreads the camera model over threads, and gathers the parameters' gradients.
#include <algorithm>
#include <map>

#include "onepass/isp/apply.h"
#include "onepass/isp/apply_simd.h"
#include "onepass/isp/bad_pixels.h"
#include "onepass/isp/image_constants.h"

namespace onepass::isp {
namespace {

constexpr int64_t kSegmentPixels = 8192;

Segments split_images(const ApplyInputs& inputs) {
  return {inputs.images(), inputs.pixels(), kSegmentPixels, Segments::kUnlimited};
}

int64_t segments_per_thread(const ApplyInputs& inputs) {
  return ceil_div(kSegmentPixels, inputs.pixels());
}

// Adds up, in a fixed order, the segments of all the images that chose the same row.
std::map<int64_t, GradientSums<float>> sum_by_row(const RowChoice& choice, const Segments& segments,
                                                  const GradientSums<float>* partials) {
  std::map<int64_t, GradientSums<double>> totals;
  for (int64_t index = 0; index < segments.count(); ++index) {
    if (const int64_t row = choice[segments[index].line]; row >= 0) {
      GradientSums<double>& total = totals[row];
      std::ranges::transform(total, partials[index], total.begin(), std::plus{});
    }
  }
  std::map<int64_t, GradientSums<float>> rounded;
  for (const auto& [row, total] : totals) {
    std::ranges::copy(total, rounded[row].begin());
  }
  return rounded;
}

void add_table_gradients(const ApplyInputs& inputs, const Segments& segments,
                         const GradientSums<float>* partials, const Tables<float>& gradients) {
  for (const auto& [frame, sums] : sum_by_row(inputs.frame, segments, partials)) {
    for (int parameter = 0; parameter < kFrameParameters; ++parameter) {
      add_frame_gradient(inputs.tables, frame, sums.data(), parameter, gradients);
    }
  }
  for (const auto& [camera, sums] : sum_by_row(inputs.camera, segments, partials)) {
    for (int parameter = 0; parameter < kCameraParameters; ++parameter) {
      add_camera_gradient(inputs.tables, camera, &sums[slot::kFrameCount], parameter, gradients);
    }
  }
}

template <typename Direction>
void forward(const CpuContext& context, const ApplyInputs& inputs, void* out) {
  const Segments segments = split_images(inputs);
  const auto loop =
      with_isa(context.isa, [](auto isa) { return ApplyLoops<isa, Direction>::forward; });
  context.threads.for_each(segments.count(), segments_per_thread(inputs),
                           [&](int64_t index) { loop(inputs, segments[index], out); });
}

template <typename Direction>
void backward(const CpuContext& context, const ApplyInputs& inputs, const ImageView& grad_out,
              const ApplyGradients& gradients) {
  if (gradients.wants_tables()) {
    gradients.start_tables(inputs, 0, 1);
  }
  if (inputs.images() * inputs.pixels() == 0) {
    return;
  }
  const Segments segments = split_images(inputs);
  auto* partials = context.scratch.array<GradientSums<float>>(segments.count());
  const auto loop =
      with_isa(context.isa, [](auto isa) { return ApplyLoops<isa, Direction>::backward; });
  context.threads.for_each(segments.count(), segments_per_thread(inputs), [&](int64_t index) {
    const auto pass = [&](bool skips_bad_pixels) {
      return loop(inputs, segments[index], grad_out, gradients.scale(), gradients.rgb,
                  skips_bad_pixels);
    };
    partials[index] = pass(false);
    if (!are_finite(partials[index])) {
      partials[index] = pass(true);
    }
  });
  if (gradients.wants_tables()) {
    add_table_gradients(inputs, segments, partials, gradients.tables);
  }
}

}  // namespace

void apply_forward(const CpuContext& context, const ApplyInputs& inputs, void* out) {
  forward<ToPhoto>(context, inputs, out);
}

void apply_backward(const CpuContext& context, const ApplyInputs& inputs, const ImageView& grad_out,
                    const ApplyGradients& gradients) {
  backward<ToPhoto>(context, inputs, grad_out, gradients);
}

void invert_forward(const CpuContext& context, const ApplyInputs& inputs, void* out) {
  forward<ToRadiance>(context, inputs, out);
}

void invert_backward(const CpuContext& context, const ApplyInputs& inputs,
                     const ImageView& grad_out, const ApplyGradients& gradients) {
  backward<ToRadiance>(context, inputs, grad_out, gradients);
}

}  // namespace onepass::isp
