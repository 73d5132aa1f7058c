// Telling a scene's photos from the pictures that reconstruction programs keep beside them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tool/inputs.h"

namespace onepass::tool {

// 1 for a folder named images, and 4 for images_4, which holds them at a quarter of the size.
std::optional<int> reduction_of(const std::string& folder);

// Removes depth maps, masks and reduced copies from what was found in `root`, and names them.
void pass_over_scene_data(std::vector<Input>& inputs, const std::filesystem::path& root,
                          Report& report);

}  // namespace onepass::tool
