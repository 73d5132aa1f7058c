// Which part of a photo shows the scene, and a small grey copy to search it in.
#pragma once

#include "tool/tracks/patches.h"

namespace onepass::tool {

// From 0 to about 1, with a contrast that does not depend on the exposure.
cv::Mat_<float> grey_picture(const Photo& photo, cv::Size size);

// Whether it is twice as wide as high and its right edge runs on into its left, as a panorama of
// the whole sphere does.
bool wraps_around(const Photo& photo);

// A photo's patches, but for those on or beside a dark surround, such as a circular fisheye's. The
// surround looks the same at every exposure, and the rim darkens faster than vignetting can.
class ScenePatches {
 public:
  ScenePatches(const Photo& photo, int32_t index);

  [[nodiscard]] cv::Size size() const { return patches_.size(); }
  [[nodiscard]] float usual_radius() const { return patches_.usual_radius(); }

  [[nodiscard]] bool shows_scene(cv::Point2f centre, float radius) const;
  [[nodiscard]] std::optional<calibration::Observation> at(cv::Point2f centre, float radius) const;

 private:
  Patches patches_;
  // How far each place is from the surround, in the photo's pixels. Empty if there is none.
  cv::Mat_<float> clearance_;
};

}  // namespace onepass::tool
