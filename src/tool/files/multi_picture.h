// The index by which a JPEG finds the pictures that follow it, such as a gain map or a preview. It
// is the "MPF" segment of CIPA DC-007.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace onepass::tool {

// Where a segment's data starts in a file, and where the file's first picture ends.
struct IndexPlace {
  size_t start, picture_end;
};

// Whether the pictures are equals, as those of a stereo pair or a panorama are.
bool lists_further_views(std::string_view index);

// Those of the pictures in `trailer`, all that follows the first, that are small copies of it.
std::vector<std::span<char>> previews_in(std::span<char> trailer, std::string_view index,
                                         IndexPlace place);

// The same index for a first picture of another length.
std::string moved_index(std::string index, IndexPlace before, IndexPlace after);

}  // namespace onepass::tool
