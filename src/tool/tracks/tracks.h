// Where photos show the same points of a scene, and in what colours.
#pragma once

#include <map>

#include "onepass/calibration/fit/split.h"
#include "tool/inputs.h"

namespace onepass::tool {

// Photos are numbered as the inputs are.
struct Correspondences {
  std::string source;
  std::vector<calibration::FoundTrack> tracks;
  std::map<int32_t, uint32_t> colmap_cameras;
};

Correspondences tracks_of_model(std::vector<Input>& inputs, const std::filesystem::path& model,
                                const Visitor& visitor, Report& report);

// From matching features, or pixel by pixel if none of them moves.
Correspondences tracks_of_photos(std::vector<Input>& inputs, bool is_tripod, const Visitor& visitor,
                                 Report& report);

}  // namespace onepass::tool
