// The names that photos get in the output folder.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tool/inputs.h"

namespace onepass::tool {

// Whether its output is something else than a file of its own format. `format` is the one that was
// asked for, if any.
bool is_converted(const Input& input, std::optional<Format> format);

// One for each input, relative to the output folder. A converted photo gets a new extension. If it
// has a namesake, the old one stays before it: a.dng beside a.jpg becomes a.dng.tif, which
// NameIndex leads back to a.dng alone.
std::vector<std::filesystem::path> output_names(const std::vector<Input>& inputs,
                                                std::optional<Format> format);

// A path without its extension, as a file system that ignores letter case sees it.
std::string folded_stem(std::filesystem::path path);

}  // namespace onepass::tool
