#include "tool/names.h"

#include <algorithm>
#include <cctype>
#include <regex>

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
  // RFC 3629's characters of two, three and four bytes; or else one stray byte.
  static const std::regex kPastAscii(
      "(?:[\xc2-\xdf]|\xe0[\xa0-\xbf]|\xed[\x80-\x9f]|[\xe1-\xec\xee\xef][\x80-\xbf]|"
      "(?:\xf0[\x90-\xbf]|\xf4[\x80-\x8f]|[\xf1-\xf3][\x80-\xbf])[\x80-\xbf])[\x80-\xbf]|"
      "([\x80-\xff])");
  std::string text;
  auto rest = name.begin();
  for (std::sregex_iterator part(name.begin(), name.end(), kPastAscii), end; part != end; ++part) {
    text += part->prefix().str() + ((*part)[1].matched ? as_ascii(part->str()) : part->str());
    rest = part->suffix().first;
  }
  return text.append(rest, name.end());
}

std::string as_ascii(const std::string& name) {
  return escaped(name, [](uint8_t byte) { return byte > 0x7f; });
}

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](uint8_t letter) { return std::tolower(letter); });
  return text;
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
