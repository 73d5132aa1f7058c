// Runs the library's kernels on a photo's pixels. A grey photo takes the green channel's vignetting
// and response, and no change of colour.
#pragma once

#include "onepass/calibration/look.h"
#include "tool/files/photo.h"

namespace onepass::tool {

// To what `wanted` would have shown, without vignetting, at the photo's own depth.
void correct(Photo& photo, const calibration::Look& own, const calibration::Look& wanted);

// Whether it has 8 bits, and correcting it would move no value by more than one level. That is less
// than compressing it again would.
bool is_left_alone(const Photo& photo, const calibration::Look& own,
                   const calibration::Look& wanted);

// From radiance to a photo, and back. `depth` is OpenCV's, for the result. A photo looks the same
// at every depth: as floats it is linear light, and as whole numbers it is encoded.
void apply(Photo& photo, const calibration::Look& look, int depth);
void undo(Photo& photo, const calibration::Look& look, int depth);

// The camera model on CV_32FC3 radiance.
cv::Mat photo_of(const cv::Mat& radiance, const calibration::Look& look);

}  // namespace onepass::tool
