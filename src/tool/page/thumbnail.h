// Small copies of photos, for the page.
#pragma once

#include <cstdint>
#include <string>

#include "tool/files/photo.h"

namespace onepass::tool {

// The longer side for a set of this many photos. It shrinks as the set grows, which bounds the
// page's size and the memory that its thumbnails take.
int thumbnail_side(int64_t photos);

// Its pixels and alpha at their own depth, with nothing of its file.
Photo thumbnail_of(const Photo& photo, int side);

// As a JPEG in base 64: upright, in sRGB, and grey where the photo is transparent.
std::string shown_as_text(const Photo& thumbnail, const Description& description);

}  // namespace onepass::tool
