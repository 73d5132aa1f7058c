// The colour that a photo shows around a place, in sRGB whatever its profile. Floats stay linear.
#pragma once

#include <memory>
#include <optional>

#include "onepass/calibration/fit/observations.h"
#include "tool/files/photo.h"
#include "tool/look/color_space.h"

namespace onepass::tool {

class Patches {
 public:
  Patches(const Photo& photo, int32_t index);

  [[nodiscard]] cv::Size size() const { return photo_->pixels.size(); }

  // Large enough to average out noise and a small error of position.
  [[nodiscard]] float usual_radius() const;

  // A disc, which looks the same however the camera is turned. The first pixel's centre is at
  // (0.5, 0.5). Absent if the disc leaves the photo, is nearly black, is outside sRGB's gamut,
  // or has a pixel that is clipped, transparent or not finite.
  [[nodiscard]] std::optional<calibration::Observation> at(cv::Point2f centre, float radius) const;

 private:
  const Photo* photo_;
  int32_t index_;
  std::shared_ptr<const ColorSpace> space_;
  float least_alpha_;
};

}  // namespace onepass::tool
