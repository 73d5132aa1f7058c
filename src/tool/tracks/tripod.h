// Tracks for photos from a camera that stood still: the same places in every one.
#pragma once

#include "onepass/calibration/fit/split.h"
#include "tool/tracks/picture.h"

namespace onepass::tool {

// Row by row.
using Grid = std::vector<std::optional<calibration::Observation>>;

// The more `photos` the set has, the fewer places each keeps.
Grid sample_grid(const ScenePatches& patches, int64_t photos);

// Of photos of one size, whatever their exposures.
bool show_the_same(const Grid& a, const Grid& b);

void add_tracks_of_grids(const std::vector<const Grid*>& grids,
                         std::vector<calibration::FoundTrack>& tracks);

}  // namespace onepass::tool
