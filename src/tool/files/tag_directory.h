// The directories of tags that make up an EXIF block or a TIFF file, as bytes. Maker notes hold
// offsets that break when a block is rebuilt, so a change here moves nothing that is already there.
// Each function throws std::out_of_range for a directory that is cut short.
#pragma once

#include <cstdint>
#include <map>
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

std::string with_processing_software(std::string block, const std::string& software);

// Changes the tag wherever the first directory or the EXIF directory has it.
void set_fraction(std::string& block, uint16_t tag, Fraction value, bool is_signed);

// A BigTIFF's first page, without its pixels, in the ordinary layout that Exiv2 reads.
std::string tags_of_bigtiff(std::string_view file);

}  // namespace onepass::tool
