// The camera model's kernels: exposure, vignetting, colour and response in one pass, or their
// inverses in the opposite order.
// docs/camera-model.md has the formulas.
#pragma once

#include <cstdint>

#include "onepass/core/array_view.h"
#include "onepass/core/context.h"

namespace onepass::isp {

inline constexpr int kColorValues = 8;
inline constexpr int kVignettingValues = 5;  // per channel
inline constexpr int kCrfValues = 4;         // per channel

// The four parameter tables, or their gradients, contiguous.
template <typename Float>
struct Tables {
  Float* exposure = nullptr;    // [frames]
  Float* vignetting = nullptr;  // [cameras, 3, 5]
  Float* color = nullptr;       // [frames, 8]
  Float* crf = nullptr;         // [cameras, 3, 4]
};

// Which row of a table each image uses.
struct RowChoice {
  static constexpr int64_t kSkip = -1;
  static constexpr int64_t kOutOfRange = -2;

  int64_t rows = 0;
  int64_t shared = kSkip;    // for every image, unless
  IndexView per_image = {};  // this has data

  ONEPASS_INLINE int64_t operator[](int64_t image) const {
    const int64_t row = per_image.data != nullptr ? per_image[image] : shared;
    return row < kSkip || row >= rows ? kOutOfRange : row;
  }
};

// [images, height, width, channels]. Rays are an image of one row.
using ImageView = StridedView<const void, 4>;

struct ApplyInputs {
  ImageView rgb;           // three channels or more; for forward, at least one pixel
  ImageView pixel_coords;  // float32 (x, y); with no data, the pixels' own centres
  int64_t sensor_width = 1;
  int64_t sensor_height = 1;
  Tables<const float> tables;
  RowChoice camera;
  RowChoice frame;
  // Whether an image with a camera and no frame gets zero exposure and colour, or skips them.
  bool has_neutral_frame = false;

  [[nodiscard]] ONEPASS_INLINE int64_t images() const { return rgb.sizes[0]; }
  [[nodiscard]] ONEPASS_INLINE int64_t width() const { return rgb.sizes[2]; }
  [[nodiscard]] ONEPASS_INLINE int64_t pixels() const { return rgb.sizes[1] * width(); }
  [[nodiscard]] ONEPASS_INLINE int64_t channels() const { return rgb.sizes[3]; }
};

// Null where a gradient is not wanted. The tables go together, and are written whole.
struct ApplyGradients {
  void* rgb = nullptr;
  Tables<float> tables;
  // For a loss whose gradients forward has found: what another term adds to each table's, where
  // it adds any, and a factor on everything. With a factor there must be three channels.
  Tables<const float> added = {};
  const float* factor = nullptr;

  [[nodiscard]] ONEPASS_INLINE float scale() const { return factor != nullptr ? *factor : 1.0F; }

  // Sets every `step`th value of each table, from `first` on, to what it is before any image's
  // part.
  ONEPASS_INLINE void start_tables(const ApplyInputs& inputs, int64_t first, int64_t step) const {
    const auto start = [&](float* values, const float* terms, int64_t count) {
      ONEPASS_NO_UNROLL
      for (int64_t index = first; index < count; index += step) {
        values[index] = terms != nullptr ? scale() * terms[index] : 0.0F;
      }
    };
    start(tables.exposure, added.exposure, inputs.frame.rows);
    start(tables.color, added.color, inputs.frame.rows * kColorValues);
    start(tables.vignetting, added.vignetting, inputs.camera.rows * 3 * kVignettingValues);
    start(tables.crf, added.crf, inputs.camera.rows * 3 * kCrfValues);
  }

  [[nodiscard]] ONEPASS_INLINE bool wants_tables() const {
    return tables.exposure != nullptr || tables.crf != nullptr;
  }
};

// `out` and `gradients.rgb` are contiguous; they and `grad_out` have the shape and dtype of rgb.
// An image whose index is out of range comes out as NaN.
void apply_forward(const CpuContext& context, const ApplyInputs& inputs, void* out);
void apply_forward(const CudaContext& context, const ApplyInputs& inputs, void* out);

void apply_backward(const CpuContext& context, const ApplyInputs& inputs, const ImageView& grad_out,
                    const ApplyGradients& gradients);
void apply_backward(const CudaContext& context, const ApplyInputs& inputs,
                    const ImageView& grad_out, const ApplyGradients& gradients);

// The same, where rgb is a photo and the result its radiance.
void invert_forward(const CpuContext& context, const ApplyInputs& inputs, void* out);
void invert_forward(const CudaContext& context, const ApplyInputs& inputs, void* out);

void invert_backward(const CpuContext& context, const ApplyInputs& inputs,
                     const ImageView& grad_out, const ApplyGradients& gradients);
void invert_backward(const CudaContext& context, const ApplyInputs& inputs,
                     const ImageView& grad_out, const ApplyGradients& gradients);

}  // namespace onepass::isp
