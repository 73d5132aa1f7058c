// What HEIC and AVIF share above their container. They differ in how pixels are compressed.
#pragma once

#include <optional>

#include "tool/files/codec.h"
#include "tool/files/heif_boxes.h"

namespace onepass::tool::heif {

// An "nclx" property: numbers from ITU-T H.273.
struct Colour {
  int primaries = 2;  // 2 is unspecified
  int transfer = 2;
  int matrix = 6;  // 0 for RGB, which lossless files use
  bool is_full_range = true;
};

enum class Chroma : uint8_t { kGrey, k420, k422, k444 };

struct Sampling {
  int bits;
  Chroma chroma;

  [[nodiscard]] int white() const { return (1 << bits) - 1; }
  bool operator==(const Sampling&) const = default;
};

// Samples here are grey or RGB up to Sampling::white(), in CV_8U or else CV_16U.
struct Compression {
  std::string_view item_type;
  std::string_view settings_type;  // of the property that a decoder starts from
  Sampling (*sampling_of)(std::string_view settings);
  // Of a file that holds just one picture, with tiles of this size. It may correct `colour`.
  cv::Mat (*decode)(const Container& file, Sampling sampling, cv::Size tile, Colour& colour);
  bool (*can_encode)(cv::Size size);
  // A file with just these samples.
  std::string (*encode)(const cv::Mat& samples, Sampling sampling, const Colour& colour);
};

// How one picture is stored. The constructor throws unless it is sound, and within the limits.
struct Layout {
  Layout(const Container& container, Id id, const Compression& compression);

  // Whether other pixels can be stored in just the same way.
  [[nodiscard]] bool can_be_encoded(const Compression& compression) const;

  std::vector<Id> tiles;  // row by row; the picture itself unless it is a grid
  int columns = 1;
  cv::Size tile_size;
  cv::Size size;
  cv::Rect shown;
  int orientation = 1;  // as EXIF numbers it
  Sampling sampling{};
  std::optional<Colour> colour;
  std::string_view profile;
};

// The items with the primary picture's EXIF and XMP.
std::optional<Id> exif_item(const Container& container);
std::optional<Id> xmp_item(const Container& container);
inline constexpr std::string_view kXmpLabels{"\0application/rdf+xml\0", 21};

struct Settings {
  std::string file;
  Colour colour;
};

cv::Mat read(const Compression& compression, std::string_view file, Extent extent, Origin& origin,
             Notices& notices);
// The origin's file, with new pixels in its picture and thumbnails, and new metadata.
Bytes write(const Compression& compression, const Output& output);

}  // namespace onepass::tool::heif
