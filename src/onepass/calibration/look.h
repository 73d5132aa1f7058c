// How one frame of one camera renders light, and the looks that photos are corrected to.
#pragma once

#include <array>
#include <cstdint>
#include <map>

#include "onepass/calibration/calibration.h"

namespace onepass::calibration {

inline constexpr float kUsualGamma = 2.2F;

// The raw values of the response x ^ exponent.
std::array<float, isp::kCrfValues> plain_response(float exponent);

struct Look {
  Camera camera;
  Image frame;

  // One row of each, valid while this look is.
  [[nodiscard]] isp::Tables<const float> tables() const {
    return {&frame.exposure, camera.vignetting[0].data(), frame.color.data(), camera.crf[0].data()};
  }
};

Look look_of(const Calibration& calibration, const Image& image);

// Radiance as it is.
Look linear_look();

// For each group, its mean exposure and colour, through the camera that took most of its photos.
std::map<int64_t, Look> average_looks(const Calibration& calibration);

// What `correct` brings each group to: its average look, at the exposure that keeps its brightness
// once the vignetting is gone. Where the calibration has no `look_stops`, the vignetting alone
// gives an estimate of them. A group of one photo keeps its exposure.
std::map<int64_t, Look> default_looks(const Calibration& calibration);

// What a photo that has `own` becomes when its set is corrected to `wanted`. A linear camera's
// photos stay linear, and the others do not become so.
Look shared_look(const Look& own, Look wanted);

}  // namespace onepass::calibration
