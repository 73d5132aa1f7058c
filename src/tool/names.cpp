#include "tool/names.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace onepass::tool {
namespace {

template <typename Predicate>
std::string escaped(const std::string& text, const Predicate& needs_escape) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string result;
  for (const char letter : text) {
    const auto byte = static_cast<uint8_t>(letter);
    result += needs_escape(byte) ? std::string{'%', kDigits[byte / 16], kDigits[byte % 16]}
                                 : std::string{letter};
  }
  return result;
}

}  // namespace

std::string as_text(const std::string& name) {
  try {
    nlohmann::json(name).dump();
    return name;
  } catch (const nlohmann::json::type_error&) {
    return escaped(name, [](uint8_t byte) { return byte > 0x7f; });
  }
}

std::string without_controls(const std::string& text) {
  return escaped(text, [](uint8_t byte) { return byte < ' ' || byte == 0x7f; });
}

std::string counted(int64_t count, const std::string& noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

std::string listed(const std::vector<std::string>& names) {
  constexpr size_t kShown = 5;
  std::string list;
  for (size_t index = 0; index < std::min(names.size(), kShown); ++index) {
    list += (index > 0 ? ", " : "") + names[index];
  }
  return names.size() > kShown ? list + " and " + std::to_string(names.size() - kShown) + " more"
                               : list;
}

}  // namespace onepass::tool
