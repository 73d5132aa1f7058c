// What a file is taken for, by its extension in any letter case.
#pragma once

#include <filesystem>

namespace onepass::tool {

bool is_video_name(const std::filesystem::path& name);

// A picture or a video, whether or not the tool can read its format. One that it cannot is then
// named as a damaged photo is.
bool is_picture_name(const std::filesystem::path& name);

}  // namespace onepass::tool
