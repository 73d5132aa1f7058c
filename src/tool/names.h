// Photos' names, as text and in messages.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace onepass::tool {

// A file's name as JSON can hold it: where it is not UTF-8, bytes past ASCII become %XX.
std::string as_text(const std::string& name);

// Control characters become %XX, so that text stays on its line and cannot drive a terminal.
std::string without_controls(const std::string& text);

// "1 photo", "2 photos".
std::string counted(int64_t count, const std::string& noun);

// The first few, and how many more.
std::string listed(const std::vector<std::string>& names);

}  // namespace onepass::tool
