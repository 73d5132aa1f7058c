// The metadata that can move from one format to another. Exiv2 is only ever given bytes, because
// it takes some file names for URLs or for standard input.
#pragma once

#include <exiv2/exif.hpp>
#include <exiv2/iptc.hpp>
#include <optional>

#include "tool/files/bytes.h"

namespace onepass::tool {

struct Metadata {
  std::string exif_block;  // as stored, from its byte-order mark on; a TIFF file has none
  Exiv2::ExifData exif;
  Exiv2::IptcData iptc;  // a TIFF file's; other formats copy theirs unparsed
  std::string xmp;
  std::string profile;  // ICC
};

// Damage gives a notice, not an error.
void read_exif_block(std::string_view block, Metadata& metadata, Notices& notices);
void read_tiff_tags(std::string_view file, Metadata& metadata, Notices& notices);

// A tag's values, by its name in the EXIF directory or else in the first one. Empty if absent.
std::vector<float> exif_numbers(const Metadata& metadata, const std::string& name);
std::string camera_of(const Metadata& metadata);
std::optional<float> stops_of(const Metadata& metadata);

// What an output names as the software that processed it.
std::string software_name(const std::string& operation);
bool is_marked(const Metadata& metadata);

// These add the record of `operation`. A block or packet has at most `limit` bytes.
std::string marked_exif(const Metadata& metadata, const std::string& operation, Notices& notices,
                        size_t limit = SIZE_MAX);
std::string marked_xmp(const Metadata& metadata, const std::string& operation, Notices& notices,
                       size_t limit = SIZE_MAX);
Bytes marked_tiff(std::string_view file, const Metadata& metadata, const std::string& operation,
                  Notices& notices);

}  // namespace onepass::tool
