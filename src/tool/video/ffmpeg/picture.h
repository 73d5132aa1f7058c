// From a decoded frame to the picture that a player shows.
#pragma once

#include <opencv2/core.hpp>
#include <span>

#include "tool/video/ffmpeg/library.h"
#include "tool/video/light.h"

namespace onepass::tool {

// One of the eight ways to turn and mirror a picture. The transposition comes first.
struct Turn {
  bool transposes = false, mirrors_x = false, mirrors_y = false;
};

// The nearest to a display matrix, which may be empty.
Turn turn_of(std::span<const uint8_t> display_matrix);

Transfer transfer_of(const AVFrame& frame);
bool is_interlaced(const AVFrame& frame);

// Throws for a frame that `picture_of` could not show.
cv::Size size_of(const AVFrame& frame, Turn turn);

// CV_8UC3, in sRGB. An interlaced frame gives its top field, since the other is of another moment.
cv::Mat picture_of(const AVFrame& frame, Turn turn);

// Scores that compare between frames of much the same view.
class Sharpness {
 public:
  double of(const AVFrame& frame);

 private:
  Owned<SwsContext> scaler_;
};

}  // namespace onepass::tool
