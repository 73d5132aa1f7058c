// Tracks for photos from a camera that stood still: the same places in every one.
#pragma once

#include "onepass/calibration/fit/split.h"
#include "tool/tracks/patches.h"

namespace onepass::tool {

// Row by row. Empty for a photo that takes no part.
using Grid = std::vector<std::optional<calibration::Observation>>;

Grid sample_grid(const Patches& patches);

// Empties the grids that show something else than the others.
void drop_unrelated(std::vector<Grid>& grids);

std::vector<calibration::FoundTrack> tracks_of_grids(const std::vector<Grid>& grids);

}  // namespace onepass::tool
