// The colour that a photo shows around a place.
#pragma once

#include <optional>

#include "onepass/calibration/fit/observations.h"
#include "tool/files/photo.h"

namespace onepass::tool {

class Patches {
 public:
  Patches(const Photo& photo, int32_t index) : photo_(&photo), index_(index) {}

  [[nodiscard]] cv::Size size() const { return photo_->pixels.size(); }

  // Large enough to average out noise and a small error of position.
  [[nodiscard]] float usual_radius() const;

  // A disc, which looks the same however the camera is turned. The first pixel's centre is at
  // (0.5, 0.5). Absent if the disc leaves the photo, is nearly black, or has a pixel that is
  // clipped, transparent or not finite.
  [[nodiscard]] std::optional<calibration::Observation> at(cv::Point2f centre, float radius) const;

 private:
  const Photo* photo_;
  int32_t index_;
};

}  // namespace onepass::tool
