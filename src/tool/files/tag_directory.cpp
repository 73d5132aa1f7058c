#include "tool/files/tag_directory.h"

#include <algorithm>
#include <array>
#include <map>
#include <stdexcept>

namespace onepass::tool {
namespace {

constexpr size_t kEntrySize = 12;
constexpr size_t kBigEntrySize = 20;
constexpr uint16_t kSoftwareTag = 0x000b;
constexpr uint16_t kExifTag = 0x8769;
constexpr auto kDirectoryTags = std::to_array<uint64_t>({kExifTag, 0x8825, 0xa005});
// Where the strips, tiles and further pictures are, and how long.
constexpr auto kPixelTags = std::to_array<uint64_t>({0x0111, 0x0117, 0x0144, 0x0145, 0x014a});

enum Type : uint8_t {
  kAscii = 2,
  kLong = 4,
  kRational = 5,
  kSignedLong = 9,
  kSignedRational = 10,
  kLong8 = 16,
  kSignedLong8 = 17,
};
// By type. It is 0 for the unknown ones, and for those that point to private directories.
constexpr auto kValueSizes =
    std::to_array<size_t>({0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 0, 0, 0, 8, 8});

size_t value_size(size_t type) { return type < kValueSizes.size() ? kValueSizes.at(type) : 0; }

// Returns where it went.
size_t append(std::string& block, std::string_view data) {
  block.append(block.size() % 2, '\0');
  block += data;
  return block.size() - data.size();
}

// Values that are too long for the entry are appended to the block.
std::string entry_for(std::string& block, size_t tag, size_t type, std::string values) {
  const Endian endian = endian_of(block);
  const size_t count = values.size() / value_size(type);
  if (values.size() > 4) {
    values = stored_integer(append(block, values), 4, endian);
  }
  values.resize(4);
  return stored_integer(tag, 2, endian) + stored_integer(type, 2, endian) +
         stored_integer(count, 4, endian) + values;
}

using Entries = std::map<size_t, std::string>;

// Returns its offset, as the block stores one.
std::string append_directory(std::string& block, const Entries& entries, size_t next) {
  const Endian endian = endian_of(block);
  std::string directory = stored_integer(entries.size(), 2, endian);
  for (const auto& [tag, entry] : entries) {
    directory += entry;
  }
  return stored_integer(append(block, directory + stored_integer(next, 4, endian)), 4, endian);
}

std::string narrowed(std::string_view values, bool is_signed, Endian endian) {
  std::string narrow;
  for (size_t at = 0; at < values.size(); at += 8) {
    const uint64_t value = load_integer(values, at, 8, endian);
    if (value + (is_signed ? uint64_t{1} << 31 : 0) > UINT32_MAX) {
      throw std::out_of_range("a value needs 64 bits");
    }
    narrow += stored_integer(value, 4, endian);
  }
  return narrow;
}

std::string append_big_directory(std::string& block, std::string_view file, size_t directory,
                                 int depth) {
  const Endian endian = endian_of(file);
  const auto load = [&](size_t at, size_t width) { return load_integer(file, at, width, endian); };
  Entries entries;
  for (size_t index = 0; index < load(directory, 8); ++index) {
    const size_t at = directory + 8 + index * kBigEntrySize;
    const size_t tag = load(at, 2);
    const size_t type = load(at + 2, 2);
    if (std::ranges::count(kPixelTags, tag) != 0 || entries.contains(tag)) {
      continue;
    }
    if (std::ranges::count(kDirectoryTags, tag) != 0 && depth < 2) {
      const size_t inner = load(at + 12, value_size(type) == 4 ? 4 : 8);
      entries[tag] =
          entry_for(block, tag, kLong, append_big_directory(block, file, inner, depth + 1));
      continue;
    }
    const size_t size = std::min<size_t>(load(at + 4, 8), file.size()) * value_size(type);
    const std::string_view values = file.substr(size > 8 ? load(at + 12, 8) : at + 12, size);
    if (value_size(type) == 0 || values.size() < size || block.size() > file.size()) {
      throw std::out_of_range("a tag cannot be read");
    }
    const bool is_signed = type == kSignedLong8;
    if (is_signed || type == kLong8) {
      entries[tag] = entry_for(block, tag, is_signed ? kSignedLong : kLong,
                               narrowed(values, is_signed, endian));
    } else {
      entries[tag] = entry_for(block, tag, type, std::string(values));
    }
  }
  return append_directory(block, entries, 0);
}

}  // namespace

std::map<size_t, size_t> entry_places(std::string_view block, size_t directory) {
  const Endian endian = endian_of(block);
  std::map<size_t, size_t> places;
  const size_t end = directory + 2 + kEntrySize * load_integer(block, directory, 2, endian);
  for (size_t at = directory + 2; at < end; at += kEntrySize) {
    places.emplace(load_integer(block, at, 2, endian), at);
  }
  return places;
}

// A longer copy of the first directory goes at the end.
std::string with_processing_software(std::string block, const std::string& software) {
  const Endian endian = endian_of(block);
  const size_t first = load_integer(block, 4, 4, endian);
  const size_t end = first + 2 + kEntrySize * load_integer(block, first, 2, endian);
  const size_t next = load_integer(block, end, 4, endian);
  Entries entries;
  for (const auto& [tag, at] : entry_places(block, first)) {
    entries[tag] = block.substr(at, kEntrySize);
  }
  entries[kSoftwareTag] = entry_for(block, kSoftwareTag, kAscii, software + '\0');
  const std::string offset = append_directory(block, entries, next);
  return block.replace(4, 4, offset);
}

void set_fraction(std::string& block, uint16_t tag, Fraction value, bool is_signed) {
  const Endian endian = endian_of(block);
  const auto load = [&](size_t at, size_t width) { return load_integer(block, at, width, endian); };
  const size_t type = is_signed ? kSignedRational : kRational;
  const std::string bytes =
      stored_integer(value.numerator, 4, endian) + stored_integer(value.denominator, 4, endian);
  std::vector directories{entry_places(block, load(4, 4))};
  if (directories[0].contains(kExifTag)) {
    directories.push_back(entry_places(block, load(directories[0].at(kExifTag) + 8, 4)));
  }
  for (const auto& places : directories) {
    if (!places.contains(tag)) {
      continue;
    }
    const size_t at = places.at(tag);
    if (load(at + 2, 2) == type && load(at + 4, 4) == 1 && load(at + 8, 4) + 8 <= block.size()) {
      block.replace(load(at + 8, 4), bytes.size(), bytes);  // a JPEG may have no room for more
    } else {
      const std::string entry = entry_for(block, tag, type, bytes);
      block.replace(at, kEntrySize, entry);
    }
  }
}

std::string tags_of_bigtiff(std::string_view file) {
  constexpr size_t kVersion = 42;
  const Endian endian = endian_of(file);
  std::string block = std::string(file.substr(0, 2)) + stored_integer(kVersion, 2, endian);
  block.resize(8);
  const std::string offset = append_big_directory(block, file, load_integer(file, 8, 8, endian), 0);
  return block.replace(4, 4, offset);
}

}  // namespace onepass::tool
