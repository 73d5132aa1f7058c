// Where photos show the same points of a scene, and in what colours.
#pragma once

#include "onepass/calibration/fit/split.h"
#include "tool/cameras.h"
#include "tool/inputs.h"

namespace onepass::tool {

// Photos are numbered as the inputs are.
struct Correspondences {
  std::string source;
  std::vector<calibration::FoundTrack> tracks;
  std::vector<CameraHints> photos;
};

// From the model's points. Photos that it lacks are matched by their features.
Correspondences tracks_of_model(std::vector<Input>& inputs, const std::filesystem::path& model,
                                const Visitor& visitor, Report& report);

// From matching features, and pixel by pixel wherever the camera stood still.
Correspondences tracks_of_photos(std::vector<Input>& inputs, const Visitor& visitor,
                                 Report& report);

// Pixel by pixel, unchecked.
Correspondences tracks_of_tripod(std::vector<Input>& inputs, const Visitor& visitor,
                                 Report& report);

}  // namespace onepass::tool
