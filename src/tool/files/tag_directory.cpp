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
constexpr uint16_t kOrientationTag = 0x0112;
constexpr uint16_t kExifTag = 0x8769;
constexpr auto kDirectoryTags = std::to_array<uint64_t>({kExifTag, 0x8825, 0xa005});
// Where the strips, tiles and further pictures are, and how long.
constexpr auto kPixelTags = std::to_array<uint64_t>({0x0111, 0x0117, 0x0144, 0x0145, 0x014a});

enum Type : uint8_t {
  kAscii = 2,
  kShort = 3,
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

size_t first_directory(std::string_view block) {
  return load_integer(block, 4, 4, endian_of(block));
}

// A directory ends with the offset of the next one.
size_t link_place(std::string_view block, size_t directory) {
  return directory + 2 + kEntrySize * load_integer(block, directory, 2, endian_of(block));
}

bool is_whole(std::string_view block, size_t directory) {
  return directory >= 8 && directory + 2 <= block.size() &&
         link_place(block, directory) + 4 <= block.size();
}

// A copy of the first directory, with this tag, goes at the end.
std::string with_tag(std::string block, size_t tag, size_t type, const std::string& values) {
  const size_t first = first_directory(block);
  const size_t next = load_integer(block, link_place(block, first), 4, endian_of(block));
  Entries entries;
  for (const auto& [other, at] : entry_places(block, first)) {
    entries[other] = block.substr(at, kEntrySize);
  }
  entries[tag] = entry_for(block, tag, type, values);
  const std::string offset = append_directory(block, entries, next);
  return block.replace(4, 4, offset);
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

bool has_first_directory(std::string_view block) {
  return is_one_of(block.substr(0, 2), {"II", "MM"}) && block.size() >= 8 &&
         is_whole(block, first_directory(block));
}

std::string with_processing_software(std::string block, const std::string& software) {
  return with_tag(std::move(block), kSoftwareTag, kAscii, software + '\0');
}

std::string with_orientation(std::string block, int orientation) {
  const std::string value = stored_integer(orientation, 2, endian_of(block));
  return with_tag(std::move(block), kOrientationTag, kShort, value);
}

std::optional<Thumbnail> thumbnail_of(std::string_view block) {
  constexpr size_t kStartTag = 0x0201;
  constexpr size_t kLengthTag = 0x0202;
  const auto load = [&](size_t at) { return load_integer(block, at, 4, endian_of(block)); };
  const size_t second = load(link_place(block, first_directory(block)));
  if (!is_whole(block, second)) {
    return std::nullopt;
  }
  const auto places = entry_places(block, second);
  if (!places.contains(kStartTag) || !places.contains(kLengthTag)) {
    return std::nullopt;
  }
  const size_t start_place = places.at(kStartTag) + 8;
  const size_t length_place = places.at(kLengthTag) + 8;
  const size_t start = std::min(load(start_place), block.size());
  const std::string_view stated = block.substr(start, load(length_place));
  const size_t end = stated.rfind("\xff\xd9");  // what follows may belong to other tags
  if (!stated.starts_with("\xff\xd8") || end == std::string_view::npos) {
    return std::nullopt;
  }
  return Thumbnail{start, end + 2, start_place, length_place};
}

void set_thumbnail(std::string& block, std::string_view jpeg) {
  const Endian endian = endian_of(block);
  const auto store = [&](size_t at, size_t value) {
    block.replace(at, 4, stored_integer(value, 4, endian));
  };
  const auto old = thumbnail_of(block);
  if (!old || jpeg.empty()) {
    store(link_place(block, first_directory(block)), 0);
    return;
  }
  block.replace(old->start, old->length, old->length, '\0');
  if (jpeg.size() <= old->length) {
    block.replace(old->start, jpeg.size(), jpeg);
  } else {
    store(old->start_place, append(block, jpeg));
  }
  store(old->length_place, jpeg.size());
}

bool has_sensor_data(std::string_view file) {
  constexpr size_t kPhotometricTag = 0x0106;
  constexpr size_t kSubdirectoriesTag = 0x014a;
  constexpr size_t kDngVersionTag = 0xc612;
  constexpr size_t kColourFilterArray = 32803;
  if (!has_first_directory(file) || load_integer(file, 2, 2, endian_of(file)) != 42) {
    return false;
  }
  const auto load = [&](size_t at, size_t width) {
    return at + width <= file.size() ? load_integer(file, at, width, endian_of(file)) : 0;
  };
  std::vector directories{first_directory(file)};
  const auto first = entry_places(file, directories[0]);
  if (const auto entry = first.find(kSubdirectoriesTag); entry != first.end()) {
    const size_t count = std::min<size_t>(load(entry->second + 4, 4), 8);
    const size_t list = count == 1 ? entry->second + 8 : load(entry->second + 8, 4);
    for (size_t index = 0; index < count; ++index) {
      directories.push_back(load(list + 4 * index, 4));
    }
  }
  return first.contains(kDngVersionTag) || std::ranges::any_of(directories, [&](size_t directory) {
           const auto places = is_whole(file, directory) ? entry_places(file, directory) : first;
           return places.contains(kPhotometricTag) &&
                  load(places.at(kPhotometricTag) + 8, 2) == kColourFilterArray;
         });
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
