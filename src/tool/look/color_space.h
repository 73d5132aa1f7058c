// The light that a photo's ICC profile describes, as a curve for each channel and three primaries.
//
// The camera model works on *model values*: a photo's colours in its own primaries, under sRGB's
// curve. Its changes of colour are given in sRGB's primaries.
#pragma once

#include <array>
#include <memory>
#include <opencv2/core.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "onepass/isp/recast.h"

namespace onepass::tool {

// sRGB's curve, from light to values and back. Below 0 it goes on as a straight line.
float srgb_encoded(float light);
float srgb_decoded(float value);

class ColorSpace {
 public:
  // No profile means sRGB. Recent answers are kept, and any thread may ask.
  static std::shared_ptr<const ColorSpace> of(std::string_view profile);

  explicit ColorSpace(std::string_view profile);

  [[nodiscard]] bool has_srgb_curves() const { return curves_[0].empty(); }
  [[nodiscard]] bool has_srgb_primaries() const { return to_srgb_ == cv::Matx33f::eye(); }
  [[nodiscard]] bool is_srgb() const { return has_srgb_curves() && has_srgb_primaries(); }
  [[nodiscard]] bool is_like(const ColorSpace& other) const;

  // The space of its model values.
  [[nodiscard]] std::shared_ptr<const ColorSpace> with_srgb_curves() const;

  // Why the profile is not followed exactly, for the user. Empty if it is.
  [[nodiscard]] const std::string& problem() const { return problem_; }

  // On linear light.
  [[nodiscard]] const cv::Matx33f& to_srgb() const { return to_srgb_; }
  [[nodiscard]] cv::Matx33f from_srgb() const { return to_srgb_.inv(); }

  // Between a file's value and the model's, both from 0 to 1.
  [[nodiscard]] float to_model(float value, int channel) const;
  [[nodiscard]] float from_model(float value, int channel) const;

  // The same in place, for grey or RGB pixels of CV_16U or CV_32F.
  void to_model(cv::Mat& pixels) const;
  void from_model(cv::Mat& pixels) const;

  [[nodiscard]] isp::ByteLevels byte_levels() const;

  // From model values to sRGB's, which leave 0 to 1 for a colour outside its gamut.
  [[nodiscard]] cv::Vec3f in_srgb(cv::Vec3f color) const;

  // A photo's pixels of any depth as CV_8UC3, for a screen. Floats are linear light. The result
  // may share its memory with `pixels`.
  [[nodiscard]] cv::Mat shown_in_srgb(const cv::Mat& pixels) const;

 private:
  // The model's values for evenly spaced ones of the file. Empty where the two are the same.
  std::array<std::vector<float>, 3> curves_;
  cv::Matx33f to_srgb_ = cv::Matx33f::eye();
  std::string problem_;
};

}  // namespace onepass::tool
