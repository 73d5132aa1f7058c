// The places of a photo that can be recognised in another.
#pragma once

#include "tool/tracks/descriptors.h"
#include "tool/tracks/picture.h"

namespace onepass::tool {

struct Feature {
  cv::Point2f place, axis;  // in the small picture that it was found in; see gradients.h
  std::optional<calibration::Observation> color;
};

// The strongest of each part of the frame come first.
struct Features {
  cv::Size size;  // of the small picture
  std::vector<Feature> points;
  std::vector<Descriptor> descriptors;
};

// The more `photos` the set has, the fewer features each may keep.
Features find_features(const Photo& photo, const ScenePatches& patches, int64_t photos);

}  // namespace onepass::tool
