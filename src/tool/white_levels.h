// Many cameras store 10, 12 or 14 bits in a 16-bit file and do not say so.
#pragma once

#include "tool/inputs.h"

namespace onepass::tool {

// Gives a white to the photos that state none, where their values show it. One dark photo cannot,
// so all those of a camera are judged together.
void find_white_levels(std::vector<Input>& inputs, Report& report);

}  // namespace onepass::tool
