#include "tool/files/metadata.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <exiv2/exiv2.hpp>

#include "tool/files/exiv2_lock.h"
#include "tool/files/tag_directory.h"

namespace onepass::tool {
namespace {

constexpr std::string_view kTool = "onepass-isp";
constexpr const char* kSoftwareKey = "Exif.Image.ProcessingSoftware";
constexpr uint16_t kLayersTag = 0x935c;

// Tags that say how a TIFF file's own pixels are stored, or that are written from elsewhere.
constexpr auto kLayoutTags = std::to_array<uint16_t>(
    {0x00fe, 0x00ff, 0x0100, 0x0101, 0x0102, 0x0103, 0x0106, 0x0107, 0x010a, 0x0111, 0x0115,
     0x0116, 0x0117, 0x0118, 0x0119, 0x011c, 0x0124, 0x0125, 0x013d, 0x0140, 0x0142, 0x0143,
     0x0144, 0x0145, 0x014a, 0x014c, 0x014d, 0x014e, 0x0150, 0x0152, 0x0153, 0x0154, 0x0155,
     0x015b, 0x0200, 0x0201, 0x0202, 0x0211, 0x0212, 0x0213, 0x0214, 0x02bc, 0x8773, kLayersTag});

// Returns false if anything had to be left out.
bool decode_tags(std::string_view tiff, Exiv2::ExifData& exif, Exiv2::IptcData& iptc) {
  const Exiv2Lock lock;
  try {
    Exiv2::XmpData xmp;
    Exiv2::TiffParser::decode(exif, iptc, xmp, bytes_of(tiff), tiff.size());
    return !Exiv2Lock::logged_an_error;
  } catch (const std::exception&) {
    return false;
  }
}

const Exiv2::Exifdatum* find_tag(const Metadata& metadata, const std::string& name) {
  for (const char* group : {"Exif.Photo.", "Exif.Image."}) {
    const auto tag = std::ranges::find(metadata.exif, group + name, &Exiv2::Exifdatum::key);
    if (tag != metadata.exif.end()) {
      return &*tag;
    }
  }
  return nullptr;
}

// The picture's own tags, without those of thumbnails and further pages.
Exiv2::ExifData descriptive_tags(const Exiv2::ExifData& exif) {
  Exiv2::ExifData kept;
  for (const auto& tag : exif) {
    const std::string group = tag.groupName();
    const bool is_layout =
        group == "Image" && std::ranges::find(kLayoutTags, tag.tag()) != kLayoutTags.end();
    const bool is_another_picture =
        group == "Thumbnail" || group == "Image2" || group == "Image3" || group.starts_with("Sub");
    if (!is_layout && !is_another_picture) {
      kept.add(tag);
    }
  }
  return kept;
}

// Exiv2 drops what it cannot place or fit, and tells only its log.
void notice_lost_tags(const Exiv2::ExifData& wanted, std::string_view written, Notices& notices) {
  Metadata found;
  decode_tags(written, found.exif, found.iptc);
  std::set<std::string> lost;
  for (const auto& tag : wanted) {
    // Pointers to directories come and go with the directories' entries.
    if (tag.count() > 0 && !tag.key().ends_with("Tag")) {
      lost.insert(tag.key());
    }
  }
  for (const auto& tag : found.exif) {
    lost.erase(tag.key());
  }
  if (!lost.empty()) {
    notices.push_back(std::to_string(lost.size()) + " EXIF tag(s) could not be kept, such as " +
                      *lost.begin());
  }
}

// The usual tag stops at 65535. Exiv2 knows where makers put a higher value and how they encode it,
// but it looks at the standard tags for one only if another tag says which to use.
std::optional<float> iso_of(const Metadata& metadata) {
  constexpr float kSaturated = 65535;
  float iso = 0;
  {
    const Exiv2Lock lock;
    if (const auto tag = Exiv2::isoSpeed(metadata.exif); tag != metadata.exif.end()) {
      std::istringstream(tag->print(&metadata.exif)) >> iso;
    }
  }
  if (iso >= 1 && iso != kSaturated) {
    return iso;
  }
  for (const char* name : {"StandardOutputSensitivity", "RecommendedExposureIndex", "ISOSpeed"}) {
    if (const auto other = number_within(metadata, name, 1, 1e7F); other && *other != kSaturated) {
      return other;
    }
  }
  return std::nullopt;
}

// An APEX value is in stops already, but counts the light taken away. Cameras write 0 for
// "unknown".
std::optional<float> apex_stops(const Metadata& metadata, const std::string& name, float least,
                                float most) {
  const float apex = number_within(metadata, name, least, most).value_or(0);
  return apex != 0 ? std::optional(-apex) : std::nullopt;
}

}  // namespace

bool read_exif_block(std::string_view block, Metadata& metadata) {
  if (block.starts_with(std::string_view("Exif\0", 5)) && block.size() >= 6) {
    block.remove_prefix(6);
  }
  // Some writers end the block without the first directory's link to the next.
  std::string whole = std::string(block).append(has_first_directory(block) ? 0 : 4, '\0');
  if (!has_first_directory(whole)) {
    return false;
  }
  metadata.exif.clear();
  Exiv2::IptcData stays_in_the_block;
  decode_tags(whole, metadata.exif, stays_in_the_block);
  metadata.exif_block = std::move(whole);
  return true;
}

void read_tiff_tags(std::string_view file, bool is_big, Metadata& metadata,
                    std::set<std::string>& unkeepable) {
  Exiv2::ExifData all;
  try {
    const std::string narrow = is_big ? tags_of_bigtiff(file) : "";
    if (!decode_tags(is_big ? narrow : file, all, metadata.iptc)) {
      unkeepable.insert("damaged tags");
    }
  } catch (const std::out_of_range&) {
    unkeepable.insert("damaged or 64-bit tags");
  }
  if (std::ranges::find(all, kLayersTag, &Exiv2::Exifdatum::tag) != all.end()) {
    unkeepable.insert("Photoshop layers");
  }
  metadata.exif = descriptive_tags(all);
}

std::vector<float> exif_numbers(const Metadata& metadata, const std::string& name) {
  const auto* tag = find_tag(metadata, name);
  std::vector<float> values(tag != nullptr ? tag->count() : 0);
  for (int i = 0; float& value : values) {
    value = tag->toFloat(i++);
  }
  return values;
}

std::string exif_text(const Metadata& metadata, const std::string& name) {
  const auto* tag = find_tag(metadata, name);
  std::string text = tag != nullptr ? tag->toString() : "";
  text.resize(std::min(text.size(), text.find('\0')));
  text.resize(text.find_last_not_of(' ') + 1);
  return printable(text);
}

std::optional<float> number_within(const Metadata& metadata, const std::string& name, float least,
                                   float most) {
  const auto values = exif_numbers(metadata, name);
  if (!values.empty() && values[0] >= least && values[0] <= most) {
    return values[0];
  }
  return std::nullopt;
}

bool names_this_tool(const Metadata& metadata) {
  return exif_text(metadata, "ProcessingSoftware").starts_with(kTool);
}

Exposure exposure_of(const Metadata& metadata) {
  const auto seconds = number_within(metadata, "ExposureTime", 1e-7F, 1e5F);
  const auto f_number = number_within(metadata, "FNumber", 0.5F, 512);
  const auto iso = iso_of(metadata);
  return {seconds ? std::log2(*seconds) : apex_stops(metadata, "ShutterSpeedValue", -16, 23),
          iso ? std::optional(std::log2(*iso)) : std::nullopt,
          f_number ? -2 * std::log2(*f_number) : apex_stops(metadata, "ApertureValue", -2, 18)};
}

int orientation_of(const Metadata& metadata) {
  return static_cast<int>(number_within(metadata, "Orientation", 1, 8).value_or(1));
}

std::string software_name(const std::string& operation) {
  return std::string(kTool) + " " + operation;
}

void set_orientation(Metadata& metadata, int orientation) {
  metadata.exif["Exif.Image.Orientation"] = static_cast<uint16_t>(orientation);
  if (!metadata.exif_block.empty()) {
    metadata.exif_block = with_orientation(metadata.exif_block, orientation);
  }
}

bool says_adobe_rgb(const Metadata& metadata) {
  constexpr float kUncalibrated = 65535;
  const auto index = metadata.exif.findKey(Exiv2::ExifKey("Exif.Iop.InteroperabilityIndex"));
  return exif_numbers(metadata, "ColorSpace") == std::vector{kUncalibrated} &&
         index != metadata.exif.end() && index->toString().starts_with("R03");
}

std::string exif_block_of(const Exiv2::ExifData& tags, Notices& notices) {
  Exiv2::Blob block;
  {
    const Exiv2Lock lock;
    Exiv2::ExifData all = tags;
    all[kSoftwareKey] = std::string(kTool);  // Exiv2 writes no block without a tag
    Exiv2::ExifParser::encode(block, Exiv2::littleEndian, all);
  }
  notice_lost_tags(tags, text_of(block), notices);
  return std::string(text_of(block));
}

Bytes marked_tiff(std::string_view file, const Metadata& metadata, const std::string& operation,
                  Notices& losses) {
  const Exiv2::ExifData wanted = descriptive_tags(metadata.exif);
  Metadata merged;
  decode_tags(file, merged.exif, merged.iptc);
  merged.iptc = metadata.iptc;
  const Exiv2::ExifData own = merged.exif;
  for (const auto& tag : wanted) {
    if (own.findKey(Exiv2::ExifKey(tag.key())) == own.end()) {
      merged.exif.add(tag);
    }
  }
  merged.exif[kSoftwareKey] = software_name(operation);
  Exiv2::XmpData xmp;
  xmp.setPacket(metadata.xmp);
  xmp.usePacket(true);

  Bytes marked;
  {
    const Exiv2Lock lock;
    Exiv2::MemIo io;
    const auto order = endian_of(file) == Endian::kBig ? Exiv2::bigEndian : Exiv2::littleEndian;
    // The software tag is new to `file`, so Exiv2 writes to `io` and not in place.
    Exiv2::TiffParser::encode(io, bytes_of(file), file.size(), order, merged.exif, merged.iptc,
                              xmp);
    marked.assign(io.mmap(), io.mmap() + io.size());
  }
  notice_lost_tags(wanted, text_of(marked), losses);
  if (metadata.exif.empty() && !metadata.exif_block.empty()) {
    losses.emplace_back("its EXIF is damaged, and could not be kept");
  }
  return marked;
}

}  // namespace onepass::tool
