#include "tool/files/record.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <sstream>
#include <stdexcept>

#include "tool/files/exiv2_lock.h"
#include "tool/files/tag_directory.h"

namespace onepass::tool {
namespace {

constexpr const char* kOperationKey = "Xmp.onepass.Operation";
constexpr const char* kPassesKey = "Xmp.onepass.Passes";
constexpr const char* kConversionKey = "Xmp.onepass.Conversion";
constexpr const char* kProfileKey = "Xmp.onepass.OriginalProfile";
constexpr const char* kThumbnailsKey = "Xmp.xmp.Thumbnails";  // of the old picture
constexpr const char* kOrientationKey = "Xmp.tiff.Orientation";

// EXIF has the shutter time twice, and editors repeat both in XMP.
struct ShutterTag {
  const char* name;
  uint16_t number;
  bool is_apex;  // -log2(seconds), which has a sign

  [[nodiscard]] std::string original_key() const {
    return std::string("Xmp.onepass.Original") + name;
  }
  [[nodiscard]] std::string xmp_key() const { return std::string("Xmp.exif.") + name; }
  [[nodiscard]] bool is(const Exiv2::Exifdatum& tag) const {
    return tag.tag() == number && (tag.groupName() == "Photo" || tag.groupName() == "Image");
  }
};

constexpr std::array<ShutterTag, 2> kShutterTags{
    {{"ExposureTime", 0x829a, false}, {"ShutterSpeedValue", 0x9201, true}}};

// The caller holds the lock, here and below.
std::optional<Exiv2::XmpData> parsed(const std::string& packet) {
  Exiv2::XmpData xmp;
  try {
    if (Exiv2::XmpParser::decode(xmp, packet.substr(0, packet.find_last_of('>') + 1)) == 0) {
      return xmp;
    }
    return std::nullopt;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

// Empty if it is absent.
std::string property(const Exiv2::XmpData& xmp, const std::string& key) {
  const auto found = xmp.findKey(Exiv2::XmpKey(key));
  return found != xmp.end() ? found->toString() : "";
}

std::string take(Exiv2::XmpData& xmp, const std::string& key) {
  std::string value = property(xmp, key);
  if (!value.empty()) {
    xmp.erase(xmp.findKey(Exiv2::XmpKey(key)));
  }
  return value;
}

// To six digits. EXIF writes 0/0 for what is unknown.
Fraction fraction_of(double value) {
  if (!(std::abs(value) < INT32_MAX)) {
    return {0, 0};
  }
  const double digits = std::clamp(5 - std::floor(std::log10(std::abs(value))), 0.0, 9.0);
  const int64_t denominator = std::llround(std::pow(10, digits));
  const int64_t numerator = std::llround(value * static_cast<double>(denominator));
  const int64_t common = std::gcd(numerator, denominator);
  return {numerator / common, denominator / common};
}

std::string to_text(Fraction value) {
  return std::to_string(value.numerator) + "/" + std::to_string(value.denominator);
}

// Empty if the photo has no such tag.
std::string value_of(const ShutterTag& shutter, const Metadata& metadata,
                     const Exiv2::XmpData& xmp) {
  std::string value = property(xmp, shutter.xmp_key());
  for (const auto& tag : metadata.exif) {
    if (shutter.is(tag) && tag.count() > 0) {
      const auto type = tag.typeId();
      const bool is_fraction = type == Exiv2::unsignedRational || type == Exiv2::signedRational;
      value = is_fraction ? tag.toString(0) : to_text(fraction_of(tag.toFloat(0)));
    }
  }
  return value;
}

// Only where the tag is already.
void set(const ShutterTag& shutter, const std::string& text, Metadata& metadata,
         Exiv2::XmpData& xmp) {
  if (!property(xmp, shutter.xmp_key()).empty()) {
    xmp[shutter.xmp_key()] = text;
  }
  Fraction value{0, 1};
  char slash = 0;
  std::istringstream(text) >> value.numerator >> slash >> value.denominator;
  for (auto& tag : metadata.exif) {
    if (!shutter.is(tag)) {
      continue;
    }
    if (shutter.is_apex) {
      tag = Exiv2::Rational(value.numerator, value.denominator);
    } else {
      tag = Exiv2::URational(value.numerator, value.denominator);
    }
    if (!metadata.exif_block.empty()) {
      set_fraction(metadata.exif_block, shutter.number, value, shutter.is_apex);
    }
  }
}

void set_shutter(double seconds, Metadata& metadata, Exiv2::XmpData& xmp) {
  for (const ShutterTag& shutter : kShutterTags) {
    const std::string old = value_of(shutter, metadata, xmp);
    if (old.empty()) {
      continue;
    }
    if (property(xmp, shutter.original_key()).empty()) {
      xmp[shutter.original_key()] = old;
    }
    const double value = shutter.is_apex ? -std::log2(seconds) : seconds;
    set(shutter, to_text(fraction_of(value)), metadata, xmp);
  }
}

void restore_shutter(Metadata& metadata, Exiv2::XmpData& xmp) {
  for (const ShutterTag& shutter : kShutterTags) {
    if (const std::string original = take(xmp, shutter.original_key()); !original.empty()) {
      set(shutter, original, metadata, xmp);
    }
  }
}

bool declares_attachment(const Exiv2::Xmpdatum& datum) {
  const std::string space = Exiv2::XmpProperties::ns(datum.groupName());
  const std::string name = datum.tagName();
  return space == "http://ns.adobe.com/hdr-gain-map/1.0/" ||
         space == "http://ns.google.com/photos/1.0/container/" ||
         (space == "http://ns.google.com/photos/1.0/camera/" &&
          (name.starts_with("MotionPhoto") || name.starts_with("MicroVideo")));
}

// A profile does not describe linear light, so it waits in the record until the picture is a photo
// again.
void move_profile(Metadata& metadata, Exiv2::XmpData& xmp, bool becomes_radiance, bool is_float) {
  if (becomes_radiance && !metadata.profile.empty()) {
    xmp[kProfileKey] = to_hex(metadata.profile);
  }
  metadata.profile = becomes_radiance || is_float ? "" : from_hex(take(xmp, kProfileKey));
}

// Exiv2 blanks what a packet says that it is about, by which some readers find a drone's data.
void keep_subject(std::string_view original, std::string& packet) {
  constexpr std::string_view kAbout = "rdf:about=";
  const size_t from = original.find(kAbout);
  const size_t to = packet.find(kAbout);
  if (from == std::string_view::npos || to == std::string::npos) {
    return;
  }
  const std::string_view rest = original.substr(from + kAbout.size());
  const std::string_view quoted = rest.substr(0, rest.find(rest.substr(0, 1), 1) + 1);
  if (quoted.starts_with('"') || quoted.starts_with('\'')) {
    packet.replace(to + kAbout.size(), 2, quoted);
  }
}

}  // namespace

Record record_of(const Metadata& metadata) {
  Record record;
  record.passes = names_this_tool(metadata) ? 1 : 0;
  if (metadata.xmp.find(kXmpNamespace) != std::string::npos) {
    constexpr int kMostPasses = 1 << 20;
    const Exiv2Lock lock;
    const Exiv2::XmpData xmp = parsed(metadata.xmp).value_or(Exiv2::XmpData());
    std::istringstream(property(xmp, kPassesKey)) >> record.passes;
    record.passes = std::clamp(record.passes, 1, kMostPasses);
    record.is_srgb_converted = property(xmp, kConversionKey) == "sRGB";
    record.profile = property(xmp, kProfileKey);
  }
  return record;
}

void bring_up_to_date(Metadata& metadata, Photo& photo, const Encoding& encoding, int passes,
                      bool keeps_attachments) {
  const Exiv2Lock lock;
  const bool is_undone = encoding.operation == "undo";
  auto parsed_xmp = parsed(metadata.xmp);
  if (!parsed_xmp) {
    if (photo.shutter_seconds || photo.is_srgb_converted ||
        (!encoding.keeps_profile && !metadata.profile.empty())) {
      throw std::runtime_error("its XMP is damaged, so what this run changes cannot be recorded");
    }
    photo.notices.emplace_back("its XMP is damaged, and was copied without the record of this run");
    return;
  }
  Exiv2::XmpData& xmp = *parsed_xmp;
  xmp[kOperationKey] = encoding.operation;
  xmp[kPassesKey] = std::to_string(passes);
  take(xmp, kConversionKey);
  if (photo.is_srgb_converted) {
    xmp[kConversionKey] = "sRGB";
  }
  try {
    if (is_undone) {
      restore_shutter(metadata, xmp);
    } else if (photo.shutter_seconds) {
      set_shutter(*photo.shutter_seconds, metadata, xmp);
    }
  } catch (const std::out_of_range&) {
    throw std::runtime_error("its EXIF is damaged, so its exposure time cannot be changed");
  }
  if (!encoding.keeps_profile) {
    move_profile(metadata, xmp, is_undone, photo.pixels.depth() == CV_32F);
  }
  for (auto datum = xmp.begin(); !keeps_attachments && datum != xmp.end();) {
    datum = declares_attachment(*datum) ? xmp.erase(datum) : std::next(datum);
  }
  for (auto datum = xmp.begin(); datum != xmp.end();) {
    datum = datum->key().starts_with(kThumbnailsKey) ? xmp.erase(datum) : std::next(datum);
  }
  if (!property(xmp, kOrientationKey).empty() && !exif_numbers(metadata, "Orientation").empty() &&
      !keeps_attachments) {
    xmp[kOrientationKey] = std::to_string(orientation_of(metadata));
  }
  // Padding of 0 would mean the default, 2 KB.
  std::string packet;
  if (Exiv2::XmpParser::encode(packet, xmp, Exiv2::XmpParser::useCompactFormat, 1) != 0) {
    throw std::runtime_error("its XMP cannot be written back");
  }
  keep_subject(metadata.xmp, packet);
  metadata.xmp = std::move(packet);
}

}  // namespace onepass::tool
