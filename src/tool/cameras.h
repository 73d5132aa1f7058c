// Which photos share a camera. One body has one response, and a vignetting for each lens, focal
// length and aperture.
#pragma once

#include "onepass/calibration/fit/observations.h"
#include "tool/inputs.h"

namespace onepass::tool {

// What is known of a photo beyond its description.
struct CameraHints {
  std::optional<uint32_t> colmap_camera;
  bool wraps_around = false;  // as a panorama of the whole sphere does
};

// Gives `set` its cameras, in the order of their first photos, and returns each input's. That of a
// skipped input means nothing.
std::vector<int32_t> group_by_camera(const std::vector<Input>& inputs,
                                     const std::vector<CameraHints>& hints,
                                     calibration::PhotoSet& set);

}  // namespace onepass::tool
