// The files that other programs keep beside a photo, under its name.
#pragma once

#include <optional>
#include <vector>

#include "tool/inputs.h"

namespace onepass::tool {

// Copies those that are still true of the outputs in `folder`, and names the others. It replaces
// no file, since nothing marks a copy as the tool's own and its owner may have edited it.
void carry_sidecars(const std::vector<Input>& inputs, std::optional<Format> format,
                    const std::filesystem::path& folder, Report& report);

}  // namespace onepass::tool
