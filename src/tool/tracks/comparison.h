// Whether two photos show the same things, and whether the camera moved between them.
#pragma once

#include "tool/tracks/features.h"
#include "tool/tracks/tripod.h"

namespace onepass::tool {

// All that is kept of a photo for finding its overlaps.
struct View {
  cv::Size size;  // empty for a photo that takes no part
  Features features;
  Grid grid;
};

struct Match {
  uint16_t first, second;  // features
};

struct Comparison {
  enum class Verdict : uint8_t { kUnrelated, kMoved, kStill };

  Verdict verdict = Verdict::kUnrelated;
  std::vector<Match> matches;  // none if only the grids show that the camera stood still
};

bool grids_agree(const View& first, const View& second);

Comparison compare(const View& first, const View& second);

}  // namespace onepass::tool
