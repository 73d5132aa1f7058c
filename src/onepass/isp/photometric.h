// The loss between a rendered image and a photo: L1 and SSIM. docs/photometric-loss.md has the
// formulas.
//
// One sweep gives the loss and its gradient together. Keeping SSIM's maps for a later backward
// sweep would move more than twice the bytes.
#pragma once

#include <array>
#include <cstdint>

#include "onepass/core/array_view.h"
#include "onepass/core/context.h"
#include "onepass/core/scalar_math.h"
#include "onepass/isp/apply.h"
#include "onepass/isp/regularizer.h"

namespace onepass::isp {

inline constexpr int kWindowReach = 5;  // from its centre
inline constexpr int kWindowSide = 2 * kWindowReach + 1;

// [images, height, width, 3] of floats, or of bytes in which 255 is white.
struct SampleView {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;  // of the values, for bytes
  bool is_bytes = false;
  std::array<int64_t, 4> strides{};

  SampleView() = default;
  SampleView(const ImageView& view) : data(view.data), dtype(view.dtype), strides(view.strides) {}
  SampleView(const StridedBytes<4>& view)
      : data(view.data), is_bytes(true), strides(view.strides) {}

  // Calls `body(T{})` with the element type.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <typename Body>
  ONEPASS_INLINE void with_type(const Body& body) const {
    if (is_bytes) {
      body(uint8_t{});
    } else {
      with_element_type(dtype, body);
    }
  }
};

// The loss is l1 * L1 + dissimilarity * (1 - SSIM) + constant.
struct PhotometricWeights {
  float l1, dissimilarity, constant;
  const float* ssim_weight = nullptr;  // if given, the weights are those of_loss for its value

  ONEPASS_INLINE static PhotometricWeights of_loss(float ssim_weight) {
    const float checked = ssim_weight >= 0 && ssim_weight <= 1 ? ssim_weight : kNaN;
    return {1 - checked, checked, 0};
  }

  [[nodiscard]] ONEPASS_INLINE PhotometricWeights resolved() const {
    return ssim_weight != nullptr ? of_loss(*ssim_weight) : *this;
  }
};

struct PhotometricInputs {
  int64_t images, height, width;
  SampleView pred, target;
  StridedBytes<3> mask;  // optional; zero leaves a pixel out, as mask_survey.h explains
  // Whether every pixel centres a window, with zeros beyond the image. If not, one must fit.
  bool pads;
  PhotometricWeights weights;

  // How far from the image's edges the windows' centres stay.
  [[nodiscard]] ONEPASS_INLINE int margin() const { return pads ? 0 : kWindowReach; }
  [[nodiscard]] int64_t pixels() const { return images * height * width; }
  [[nodiscard]] int64_t windows() const {
    return images * (height - int64_t{2} * margin()) * (width - int64_t{2} * margin());
  }
};

struct LossTerms {
  float l1, ssim, regularization;
};

// Rides in the kernel that finishes the loss, which saves its own two launches.
struct AddedRegularizer {
  bool is_added = false;
  bool wants_gradients = false;
  RegularizerInputs inputs = {};
  RegularizerGradients gradients = {};
};

struct PhotometricResults {
  float* loss;
  LossTerms* terms;  // optional
  float* gradient;   // by pred, contiguous; null if it is not wanted
};

void photometric_forward(const CpuContext& context, const PhotometricInputs& inputs,
                         const AddedRegularizer& regularizer, const PhotometricResults& results);
void photometric_forward(const CudaContext& context, const PhotometricInputs& inputs,
                         const AddedRegularizer& regularizer, const PhotometricResults& results);

// Forward's gradient times the upstream one. Only now is it rounded to pred's dtype, so that a
// GradScaler can keep it from underflowing.
void photometric_backward(const CpuContext& context, const float* gradient, const float* upstream,
                          const FlatView<void>& grad_pred);
void photometric_backward(const CudaContext& context, const float* gradient, const float* upstream,
                          const FlatView<void>& grad_pred);

}  // namespace onepass::isp
