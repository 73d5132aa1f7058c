#include "tool/files/multi_picture.h"

#include <algorithm>
#include <vector>

#include "tool/files/tag_directory.h"

namespace onepass::tool {
namespace {

// After this many bytes of name comes a TIFF header, from which all offsets count.
constexpr size_t kHeader = 4;

Endian endian_of_index(std::string_view index) { return endian_of(index.substr(kHeader)); }

// Each picture has a row with its kind, its length and its offset, in four bytes each.
std::vector<size_t> row_places(std::string_view index) {
  constexpr size_t kRowsTag = 0xb002;
  constexpr size_t kRowSize = 16;
  const auto load = [&](size_t at) { return load_integer(index, at, 4, endian_of_index(index)); };
  const auto entries = entry_places(index.substr(kHeader), load(kHeader + 4));
  std::vector<size_t> rows;
  if (const auto entry = entries.find(kRowsTag); entry != entries.end()) {
    const size_t first = kHeader + load(kHeader + entry->second + 8);
    const size_t end = std::min(first + load(kHeader + entry->second + 4), index.size());
    for (size_t at = first; at + kRowSize <= end; at += kRowSize) {
      rows.push_back(at);
    }
  }
  return rows;
}

}  // namespace

bool lists_further_views(std::string_view index) {
  constexpr size_t kMultiFrameClass = 2;
  return std::ranges::any_of(row_places(index), [&](size_t row) {
    return (load_integer(index, row, 4, endian_of_index(index)) >> 16 & 0xff) == kMultiFrameClass;
  });
}

std::vector<std::span<char>> previews_in(std::span<char> trailer, std::string_view index,
                                         IndexPlace place) {
  constexpr size_t kPreviewClass = 1;
  constexpr size_t kMostPreviews = 5;  // there is one kind for each of five sizes
  const auto load = [&](size_t at) { return load_integer(index, at, 4, endian_of_index(index)); };
  std::vector<std::span<char>> previews;
  for (const size_t row : row_places(index)) {
    const size_t start = place.start + kHeader + load(row + 8) - place.picture_end;
    if ((load(row) >> 16 & 0xff) == kPreviewClass && start < trailer.size() &&
        previews.size() < kMostPreviews) {
      previews.push_back(trailer.subspan(start, std::min(load(row + 4), trailer.size() - start)));
    }
  }
  return previews;
}

std::string moved_index(std::string index, IndexPlace before, IndexPlace after) {
  const Endian endian = endian_of_index(index);
  const size_t growth = (after.picture_end - after.start) - (before.picture_end - before.start);
  for (const size_t row : row_places(index)) {
    if (const size_t offset = load_integer(index, row + 8, 4, endian); offset == 0) {
      index.replace(row + 4, 4, stored_integer(after.picture_end, 4, endian));
    } else {
      index.replace(row + 8, 4, stored_integer(offset + growth, 4, endian));
    }
  }
  return index;
}

}  // namespace onepass::tool
