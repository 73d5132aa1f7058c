// What the photometric loss must know of a mask before it reads the images.
//
// Under a mask, SSIM is the mean over the windows that are centred on a kept pixel, and a window's
// statistics are those of its kept pixels alone. So each such window has a *boost*: the factor that
// makes its kept pixels' weights add up to 1. Any other window's boost is 0.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "onepass/core/index.h"
#include "onepass/isp/photometric.h"
#include "onepass/isp/photometric_math.h"

namespace onepass::isp {

// What the loss's two means are over.
struct Counted {
  int64_t pixels, windows;

  ONEPASS_INLINE friend Counted operator+(const Counted& a, const Counted& b) {
    return {a.pixels + b.pixels, a.windows + b.windows};
  }
};

// One for each pixel. Images that share a mask share these.
struct WindowBoosts {
  float* data = nullptr;  // null without a mask
  int64_t image_stride = 0, width = 0;

  [[nodiscard]] ONEPASS_INLINE float* row(int64_t image, int64_t row) const {
    return data + image * image_stride + row * width;
  }
};

// The masks, cut into patches that are each surveyed from top to bottom.
class MaskSurvey {
 public:
  static constexpr int kRows = 16;

  struct Patch {
    int64_t image, top, left;
  };

  // For inputs with a mask and at least one pixel. A patch is `columns` wide.
  MaskSurvey(const PhotometricInputs& inputs, int columns, Scratch& scratch)
      : mask_(inputs.mask),
        height_(inputs.height),
        width_(inputs.width),
        margin_(inputs.margin()),
        columns_(columns),
        masks_(mask_.strides[0] == 0 ? 1 : inputs.images),
        images_per_mask_(inputs.images / masks_),
        across_(ceil_div(width_, columns)),
        down_(ceil_div(height_, kRows)),
        boosts_{scratch.array<float>(masks_ * height_ * width_), masks_ > 1 ? height_ * width_ : 0,
                width_} {}

  [[nodiscard]] const WindowBoosts& boosts() const { return boosts_; }
  [[nodiscard]] ONEPASS_INLINE int64_t patches() const {
    return masks_ * down_.divisor() * across_.divisor();
  }
  [[nodiscard]] ONEPASS_INLINE Patch patch(int64_t index) const {
    const auto [all_bands, across] = across_.divide(index);
    const auto [image, band] = down_.divide(all_bands);
    return {image, band * kRows, across * columns_};
  }

  // Bit i says whether the mask keeps this column's pixel in row `top - kWindowReach + i`, for all
  // the rows that the patch's windows reach. The zeros that pad the images count as kept, as they
  // do without a mask.
  [[nodiscard]] ONEPASS_INLINE uint32_t kept_rows(const Patch& patch, int64_t column) const {
    const int64_t first = patch.top - kWindowReach;
    const uint32_t inside = column >= 0 && column < width_ ? rows_within(first, 0) : 0;
    int64_t offset = mask_.offset(patch.image, first, column);
    uint32_t kept = 0;
    ONEPASS_UNROLL
    for (int row = 0; row < kRows + 2 * kWindowReach; ++row, offset += mask_.strides[1]) {
      const uint8_t value = (inside & 1U << row) != 0 ? mask_.data[offset] : 1;
      kept |= value != 0 ? 1U << row : 0;
    }
    return kept;
  }

  // Writes the boosts of one of the patch's columns, and returns its part of the counts. `shares`
  // are its windows' kept weights.
  [[nodiscard]] ONEPASS_INLINE Counted finish(const Patch& patch, int64_t column,
                                              uint32_t kept_rows,
                                              const std::array<float, kRows>& shares) const {
    if (column >= width_) {
      return {};
    }
    const uint32_t inside = rows_within(patch.top, 0) & ((1U << kRows) - 1);
    const uint32_t kept = kept_rows >> kWindowReach & inside;
    const bool has_centres = column >= margin_ && column < width_ - margin_;
    const uint32_t centres = has_centres ? kept & rows_within(patch.top, margin_) : 0;
    float* boosts = boosts_.row(patch.image, patch.top) + column;
    ONEPASS_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if ((inside & 1U << row) != 0) {
        boosts[row * width_] = (centres & 1U << row) != 0 ? fast_reciprocal(shares[row]) : 0.0F;
      }
    }
    return {count_bits(kept) * images_per_mask_, count_bits(centres) * images_per_mask_};
  }

 private:
  // Bit i says whether row `first + i` is at least `margin` rows inside the image.
  [[nodiscard]] ONEPASS_INLINE uint32_t rows_within(int64_t first, int64_t margin) const {
    const auto before = [&](int64_t end) {
      return (1U << std::clamp<int64_t>(end - first, 0, 31)) - 1;
    };
    return before(height_ - margin) & ~before(margin);
  }

  ONEPASS_INLINE static int count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
    return __popc(bits);
#else
    return std::popcount(bits);
#endif
  }

  StridedBytes<3> mask_;
  int64_t height_, width_, margin_, columns_, masks_, images_per_mask_;
  Divider across_, down_;
  WindowBoosts boosts_;
};

// The kept weight of one column of a window, whose top row is bit 0.
ONEPASS_INLINE constexpr float kept_weight(uint32_t kept_rows) {
  float weight = 0;
  ONEPASS_UNROLL
  for (int tap = 0; tap < kWindowSide; ++tap) {
    weight += (kept_rows & 1U << tap) != 0 ? window_weight(tap) : 0.0F;
  }
  return weight;
}

}  // namespace onepass::isp
