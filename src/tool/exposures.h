// What the exposure tags of a set of photos say, and what they should say once it is corrected.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "tool/inputs.h"

namespace onepass::tool {

// Gives `Description::stops` to the photos whose tags can be compared with one another.
void find_comparable_stops(std::vector<Input>& inputs);

// A photo that is being made to agree with the others of its group.
struct Brightening {
  Exposure tags;
  int64_t group = 0;
  float stops = 0;
};

// The shutter times with which the tags of each group's photos give one exposure, as their pixels
// will. A photo has none if its own is unknown, or is right already.
std::vector<std::optional<double>> agreeing_shutter_seconds(const std::vector<Brightening>& photos);

}  // namespace onepass::tool
