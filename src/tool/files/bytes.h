// Runs of bytes, and the integers that file formats store in them.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace onepass::tool {

using Bytes = std::vector<uint8_t>;
using Notices = std::vector<std::string>;

enum class Endian : uint8_t { kLittle, kBig };

inline const uint8_t* bytes_of(std::string_view text) {
  return reinterpret_cast<const uint8_t*>(text.data());
}

inline std::string_view text_of(std::span<const uint8_t> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

inline uint64_t load_integer(std::string_view data, size_t at, size_t width, Endian endian) {
  uint64_t value = 0;
  for (size_t i = 0; i < width; ++i) {
    const size_t byte = endian == Endian::kBig ? i : width - 1 - i;
    value = value << 8 | static_cast<uint8_t>(data.at(at + byte));
  }
  return value;
}

inline std::string stored_integer(size_t value, size_t width, Endian endian) {
  std::string data(width, '\0');
  for (size_t i = 0; i < width; ++i) {
    data[endian == Endian::kBig ? width - 1 - i : i] = static_cast<char>(value >> 8 * i);
  }
  return data;
}

inline std::string to_hex(std::string_view data) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const char letter : data) {
    const auto byte = static_cast<uint8_t>(letter);
    text += {kDigits[byte / 16], kDigits[byte % 16]};
  }
  return text;
}

// Throws std::invalid_argument for anything but pairs of digits.
inline std::string from_hex(std::string_view text) {
  std::string data;
  for (size_t at = 0; at + 1 < text.size(); at += 2) {
    uint8_t byte = 0;
    const char* pair = &text[at];
    if (std::from_chars(pair, pair + 2, byte, 16).ptr != pair + 2) {
      throw std::invalid_argument("its metadata is damaged");
    }
    data += static_cast<char>(byte);
  }
  return data;
}

// Text from a file, made safe for a terminal and for JSON.
inline std::string printable(std::string_view text) {
  std::string safe(text);
  for (char& letter : safe) {
    if (letter < ' ' || letter > '~') {
      letter = '?';
    }
  }
  return safe;
}

}  // namespace onepass::tool
