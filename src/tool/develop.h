// Runs the library's kernels on a photo's pixels. A grey photo takes the green channel's vignetting
// and response, and no change of colour.
#pragma once

#include <memory>

#include "onepass/calibration/look.h"
#include "tool/files/photo.h"
#include "tool/look/black.h"
#include "tool/look/color_space.h"

namespace onepass::tool {

// What a photo's values stand for, and how its ends are treated.
struct Reading {
  std::shared_ptr<const ColorSpace> space;
  Black black;
  bool is_srgb_converted = false;  // as in Photo
  float ceiling = isp::kLowestCeiling;
};

// To what `wanted` would have shown, without vignetting, at the same depth and in the same space.
void correct(cv::Mat& pixels, const Reading& reading, const calibration::Look& own,
             const calibration::Look& wanted);

// From radiance to a photo, and back. `depth` is OpenCV's, for the result. A photo looks the same
// at every depth: as floats it is linear light, and as whole numbers it is encoded.
//
// If the calibration `is_color_managed`, floats get sRGB's primaries, and go below 0 for a colour
// outside them. Whole numbers cannot, so they keep the photo's own primaries, even as radiance.
void apply(Photo& photo, const calibration::Look& look, bool is_color_managed, int depth);
void undo(Photo& photo, const calibration::Look& look, bool is_color_managed, int depth);

// The camera model on CV_32FC3 radiance.
cv::Mat photo_of(const cv::Mat& radiance, const calibration::Look& look);

}  // namespace onepass::tool
