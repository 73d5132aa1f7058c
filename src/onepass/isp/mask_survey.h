// What the photometric loss must know of a mask before it reads the images.
//
// Under a mask, SSIM is the mean over the windows that are centred on a kept pixel, and a window's
// statistics are those of its kept pixels alone. So each such window has a *boost*: the factor that
// makes its kept pixels' weights add up to 1. Any other window's boost is 0.
#pragma once

#include <array>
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

// A task is a patch of one mask, which one thread walks from top to bottom.
class MaskSurvey {
 public:
  // For inputs with a mask and at least one pixel.
  MaskSurvey(const PhotometricInputs& inputs, Scratch& scratch)
      : mask_(inputs.mask),
        height_(inputs.height),
        width_(inputs.width),
        margin_(inputs.margin()),
        masks_(mask_.strides[0] == 0 ? 1 : inputs.images),
        images_per_mask_(inputs.images / masks_),
        across_(ceil_div(width_, kColumns)),
        down_(ceil_div(height_, kRows)),
        boosts_{scratch.array<float>(masks_ * height_ * width_), masks_ > 1 ? height_ * width_ : 0,
                width_} {}

  [[nodiscard]] const WindowBoosts& boosts() const { return boosts_; }
  [[nodiscard]] ONEPASS_INLINE int64_t tasks() const {
    return masks_ * down_.divisor() * across_.divisor();
  }

  // Writes the patch's boosts, and returns its part of the counts.
  ONEPASS_INLINE Counted operator()(int64_t task) const {
    const auto [all_bands, patch] = across_.divide(task);
    const auto [image, band] = down_.divide(all_bands);
    const int64_t left = patch * kColumns;
    const int64_t top = band * kRows;
    const int64_t bottom = top + kRows < height_ ? top + kRows : height_;
    // The kept weight so far of the windows that reach the newest row, the oldest window first.
    std::array<Shares, kWindowSide> shares{};
    Counted counted{};
    ONEPASS_NO_UNROLL
    for (int64_t row = top - kWindowReach; row < bottom + kWindowReach; ++row) {
      const Shares across = blurred_across(image, row, left);
      ONEPASS_UNROLL
      for (int age = 0; age < kWindowSide; ++age) {
        ONEPASS_UNROLL
        for (int column = 0; column < kColumns; ++column) {
          const float earlier = age + 1 < kWindowSide ? shares[age + 1][column] : 0.0F;
          shares[age][column] = earlier + window_weight(age) * across[column];
        }
      }
      if (row - kWindowReach >= top) {
        counted = counted + finish_row(image, row - kWindowReach, left, shares[0]);
      }
    }
    return {counted.pixels * images_per_mask_, counted.windows * images_per_mask_};
  }

 private:
  static constexpr int kColumns = 4;
  static constexpr int kRows = 16;
  using Shares = std::array<float, kColumns>;

  // The zeros that pad the images count as kept, as they do without a mask.
  [[nodiscard]] ONEPASS_INLINE bool is_kept(int64_t image, int64_t row, int64_t column) const {
    const bool is_inside = row >= 0 && row < height_ && column >= 0 && column < width_;
    return !is_inside || mask_.data[mask_.offset(image, row, column)] != 0;
  }

  [[nodiscard]] ONEPASS_INLINE Shares blurred_across(int64_t image, int64_t row,
                                                     int64_t left) const {
    std::array<float, kColumns + kWindowSide - 1> kept;
    ONEPASS_UNROLL
    for (int index = 0; index < int{kept.size()}; ++index) {
      kept[index] = is_kept(image, row, left + index - kWindowReach) ? 1.0F : 0.0F;
    }
    Shares sums{};
    ONEPASS_UNROLL
    for (int tap = 0; tap < kWindowSide; ++tap) {
      ONEPASS_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        sums[column] += window_weight(tap) * kept[column + tap];
      }
    }
    return sums;
  }

  [[nodiscard]] ONEPASS_INLINE Counted finish_row(int64_t image, int64_t row, int64_t left,
                                                  const Shares& shares) const {
    Counted counted{};
    ONEPASS_UNROLL
    for (int index = 0; index < kColumns; ++index) {
      if (const int64_t column = left + index; column < width_) {
        const bool keeps = is_kept(image, row, column);
        const bool is_centre = keeps && row >= margin_ && row < height_ - margin_ &&
                               column >= margin_ && column < width_ - margin_;
        boosts_.row(image, row)[column] = is_centre ? fast_reciprocal(shares[index]) : 0.0F;
        counted = counted + Counted{keeps ? 1 : 0, is_centre ? 1 : 0};
      }
    }
    return counted;
  }

  StridedBytes<3> mask_;
  int64_t height_, width_, margin_, masks_, images_per_mask_;
  Divider across_, down_;
  WindowBoosts boosts_;
};

}  // namespace onepass::isp
