// Telling photos from what earlier runs made of them and left in the same folder.
#pragma once

#include <vector>

#include "tool/inputs.h"

namespace onepass::tool {

// Outputs whose own photos are elsewhere stay, since a run's results may be the next one's inputs.
// A video is still one input here, and is the forerunner of every frame that bears its name.
void pass_over_earlier_outputs(std::vector<Input>& inputs, Report& report);

}  // namespace onepass::tool
