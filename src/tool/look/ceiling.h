// Where a brightened photo starts to roll off into white.
//
// A low ceiling saves the photo's own highlights, at the cost of contrast in what is a little
// darker. A photo that has no highlights, such as one of snow that the camera made grey, should
// not pay that.
#pragma once

#include "tool/develop.h"

namespace onepass::tool {

// The ceiling, for `Reading`, that leaves this sample of a photo the most contrast and turns next
// to none of it white. It changes smoothly with the picture, so a time-lapse does not flicker.
float best_ceiling(const cv::Mat& sample, Reading reading, const calibration::Look& own,
                   const calibration::Look& wanted);

}  // namespace onepass::tool
