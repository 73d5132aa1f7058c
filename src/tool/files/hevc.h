// The sizes that HEVC data states for itself. A decoder allocates by these, whatever the file's
// header says, and libheif 1.15 sets it no limit.
#pragma once

#include <opencv2/core.hpp>
#include <string_view>

namespace onepass::tool {

// Throws if the "hvcC" settings or the data describe a picture that is larger than `size` with its
// padding.
void require_hevc_within(std::string_view settings, std::string_view data, cv::Size size);

}  // namespace onepass::tool
