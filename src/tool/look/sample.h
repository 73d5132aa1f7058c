// A few thousand of a photo's pixels, which tell its brightness and its black, and what a
// correction did to it, in far less time than reading them all.
#pragma once

#include <opencv2/core.hpp>

#include "tool/look/color_space.h"

namespace onepass::tool {

// Evenly spread, at most `side` along the longer side, and stored as the photo stores them.
cv::Mat sample_of(const cv::Mat& pixels, int side);

// RGB as the eye weighs it, where white is 1: model values, or sRGB's curve on floats.
using Levels = cv::Mat_<cv::Vec3f>;

Levels levels_of(const cv::Mat& sample, const ColorSpace& space);

// Over the channels of the pixels that are finite.
double mean_level(const Levels& levels);

}  // namespace onepass::tool
