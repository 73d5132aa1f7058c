#pragma once

#include <string_view>

namespace onepass::tool {

// web/page.html with its style and scripts, which page.cmake puts together.
extern const std::string_view kPageTemplate;

// Where in it a run's JSON goes.
inline constexpr std::string_view kRunPlaceholder = "@RUN@";

}  // namespace onepass::tool
