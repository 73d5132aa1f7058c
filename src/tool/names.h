// Photos' names, as text and in messages.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace onepass::tool {

// A file's name as JSON can hold it: a byte that is no part of a UTF-8 character becomes %XX.
std::string as_text(const std::string& name);

// Every byte past ASCII becomes %XX, so that two spellings of one name compare equal.
std::string as_ascii(const std::string& name);

// Of ASCII letters only.
std::string lower_case(std::string text);

// Control characters become %XX, so that text stays on its line and cannot drive a terminal.
std::string without_controls(const std::string& text);

// "1 photo", "2 photos".
std::string counted(int64_t count, const std::string& noun);

// The first few, and how many more.
std::string listed(const std::vector<std::string>& names);

}  // namespace onepass::tool
