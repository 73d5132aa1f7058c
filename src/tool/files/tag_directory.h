// The directories of tags that make up an EXIF block or a TIFF file, as bytes. Maker notes hold
// offsets that break when a block is rebuilt, so a change here moves nothing that is already there.
// Each function throws std::out_of_range for a directory that is cut short.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "tool/files/bytes.h"

namespace onepass::tool {

struct Fraction {
  int64_t numerator, denominator;
};

inline Endian endian_of(std::string_view block) {
  return block.starts_with("MM") ? Endian::kBig : Endian::kLittle;
}

// Where each of a directory's entries is, by tag.
std::map<size_t, size_t> entry_places(std::string_view block, size_t directory);

// Whether the first directory is whole. The functions below need no more than that.
bool has_first_directory(std::string_view block);

std::string with_processing_software(std::string block, const std::string& software);
std::string with_orientation(std::string block, int orientation);

struct Thumbnail {
  size_t start, length;
  size_t start_place, length_place;  // where the block stores those two
};

// The JPEG in the second directory.
std::optional<Thumbnail> thumbnail_of(std::string_view block);
// Replaces that, or with no JPEG drops the second directory.
void set_thumbnail(std::string& block, std::string_view jpeg);

// Whether a file that starts as a TIFF does holds a sensor's data, as a DNG or most raw files do.
bool has_sensor_data(std::string_view file);

// Changes the tag wherever the first directory or the EXIF directory has it.
void set_fraction(std::string& block, uint16_t tag, Fraction value, bool is_signed);

// A BigTIFF's first page, without its pixels, in the ordinary layout that Exiv2 reads.
std::string tags_of_bigtiff(std::string_view file);

}  // namespace onepass::tool
