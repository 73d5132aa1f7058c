// The metadata that can move from one format to another. Exiv2 is only ever given bytes, because
// it takes some file names for URLs or for standard input.
#pragma once

#include <exiv2/exif.hpp>
#include <exiv2/iptc.hpp>
#include <set>

#include "tool/files/bytes.h"
#include "tool/files/photo.h"

namespace onepass::tool {

struct Metadata {
  std::string exif_block;  // as stored, from its byte-order mark on; a TIFF file has none
  Exiv2::ExifData exif;
  Exiv2::IptcData iptc;  // a TIFF file's; other formats copy theirs unparsed
  std::string xmp;
  std::string profile;  // ICC
};

// A block is kept as it is. False, with nothing read, if it does not start as EXIF does.
[[nodiscard]] bool read_exif_block(std::string_view block, Metadata& metadata);
// Adds a name to `unkeepable` for whatever cannot be written back.
void read_tiff_tags(std::string_view file, bool is_big, Metadata& metadata,
                    std::set<std::string>& unkeepable);

// A tag's values, by its name in the EXIF directory or else in the first one. Empty if absent.
std::vector<float> exif_numbers(const Metadata& metadata, const std::string& name);
std::string exif_text(const Metadata& metadata, const std::string& name);
std::optional<float> number_within(const Metadata& metadata, const std::string& name, float least,
                                   float most);
Exposure exposure_of(const Metadata& metadata);
int orientation_of(const Metadata& metadata);
void set_orientation(Metadata& metadata, int orientation);
// As cameras do, in place of a profile.
bool says_adobe_rgb(const Metadata& metadata);

// What an output names as the software that processed it.
std::string software_name(const std::string& operation);
bool names_this_tool(const Metadata& metadata);

// For tags that came in no block, such as a TIFF file's.
std::string exif_block_of(const Exiv2::ExifData& tags, Notices& notices);
// The file with all of the metadata. `losses` gets a message if some of it found no place.
Bytes marked_tiff(std::string_view file, const Metadata& metadata, const std::string& operation,
                  Notices& losses);

}  // namespace onepass::tool
