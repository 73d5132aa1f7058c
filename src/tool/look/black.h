// Which of a photo's darkest values hold no picture: its noise, and the surround of a circular
// fisheye or of an undistorted photo.
#pragma once

#include <optional>

#include "onepass/isp/recast_limits.h"
#include "tool/look/sample.h"

namespace onepass::tool {

struct Black {
  isp::BlackLevel level;
  // Where there is a surround, the farthest place from the centre that is not part of it, in the
  // coordinates that vignetting uses.
  std::optional<isp::Position<float>> rim;
};

// `depth` is the photo's, as OpenCV numbers them.
Black black_of(const Levels& levels, int depth);

}  // namespace onepass::tool
