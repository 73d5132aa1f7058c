#include "tool/files/metadata.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <exiv2/exiv2.hpp>
#include <map>
#include <mutex>
#include <set>
#include <sstream>

namespace onepass::tool {
namespace {

constexpr std::string_view kTool = "onepass-isp";
constexpr const char* kXmpNamespace = "urn:onepass-isp:xmp:1/";
constexpr const char* kSoftwareKey = "Exif.Image.ProcessingSoftware";
constexpr uint16_t kSoftwareTag = 0x000b;
constexpr uint16_t kLayersTag = 0x935c;

// Tags that say how a TIFF file's own pixels are stored, or that are written from elsewhere.
constexpr auto kLayoutTags = std::to_array<uint16_t>(
    {0x00fe, 0x00ff, 0x0100, 0x0101, 0x0102, 0x0103, 0x0106, 0x0107, 0x010a, 0x0111, 0x0115,
     0x0116, 0x0117, 0x0118, 0x0119, 0x011c, 0x0124, 0x0125, 0x013d, 0x0140, 0x0142, 0x0143,
     0x0144, 0x0145, 0x014a, 0x014c, 0x014d, 0x014e, 0x0150, 0x0152, 0x0153, 0x0154, 0x0155,
     0x015b, 0x0200, 0x0201, 0x0202, 0x0211, 0x0212, 0x0213, 0x0214, 0x02bc, 0x8773, kLayersTag});

// Exiv2's XMP toolkit and its log are global, and any of its parsers may reach both.
class Exiv2Lock {
 public:
  Exiv2Lock() {
    [[maybe_unused]] static const bool is_set_up = [] {
      Exiv2::LogMsg::setLevel(Exiv2::LogMsg::error);
      Exiv2::LogMsg::setHandler([](int, const char*) { logged_an_error = true; });
      Exiv2::XmpParser::initialize();
      Exiv2::XmpProperties::registerNs(kXmpNamespace, "onepass");
      return true;
    }();
    logged_an_error = false;
  }

  static inline bool logged_an_error = false;

 private:
  static inline std::mutex mutex;
  std::scoped_lock<std::mutex> lock_{mutex};
};

Endian endian_of(std::string_view block) {
  return block.starts_with("MM") ? Endian::kBig : Endian::kLittle;
}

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

// Maker notes hold offsets that break when a block is rebuilt, unless Exiv2 knows the maker. So
// every byte stays where it is, and a longer copy of the first directory goes at the end.
std::string with_software_appended(std::string block, const std::string& software) {
  constexpr size_t kEntrySize = 12;
  constexpr size_t kAscii = 2;
  const Endian endian = endian_of(block);
  const size_t first_entry = load_integer(block, 4, 4, endian) + size_t{2};
  const size_t end = first_entry + kEntrySize * load_integer(block, first_entry - 2, 2, endian);
  const uint32_t next_directory = load_integer(block, end, 4, endian);
  std::map<uint32_t, std::string> entries;
  for (size_t at = first_entry; at < end; at += kEntrySize) {
    entries.emplace(load_integer(block, at, 2, endian), block.substr(at, kEntrySize));
  }
  const auto align = [&] { block.append(block.size() % 2, '\0'); };
  align();
  entries[kSoftwareTag] =
      stored_integer(kSoftwareTag, 2, endian) + stored_integer(kAscii, 2, endian) +
      stored_integer(software.size() + 1, 4, endian) + stored_integer(block.size(), 4, endian);
  block += software + '\0';
  align();
  block.replace(4, 4, stored_integer(block.size(), 4, endian));
  block += stored_integer(entries.size(), 2, endian);
  for (const auto& [tag, entry] : entries) {
    block += entry;
  }
  return block + stored_integer(next_directory, 4, endian);
}

std::string rebuilt_block(Exiv2::ExifData exif, Endian endian, const std::string& software) {
  const Exiv2Lock lock;
  exif[kSoftwareKey] = software;
  Exiv2::Blob block;
  Exiv2::ExifParser::encode(block, endian == Endian::kBig ? Exiv2::bigEndian : Exiv2::littleEndian,
                            exif);
  return std::string(text_of(block));
}

// Empty if the packet cannot be parsed.
std::string with_operation(const std::string& packet, const std::string& operation) {
  const Exiv2Lock lock;
  try {
    Exiv2::XmpData xmp;
    std::string marked;
    if (Exiv2::XmpParser::decode(xmp, packet.substr(0, packet.find_last_of('>') + 1)) != 0) {
      return {};
    }
    xmp["Xmp.onepass.Operation"] = operation;
    // Padding of 0 would mean the default, 2 KB.
    Exiv2::XmpParser::encode(marked, xmp, Exiv2::XmpParser::useCompactFormat, 1);
    return marked;
  } catch (const std::exception&) {
    return {};
  }
}

}  // namespace

void read_exif_block(std::string_view block, Metadata& metadata, Notices& notices) {
  if (block.starts_with(std::string_view("Exif\0", 5)) && block.size() >= 6) {
    block.remove_prefix(6);
  }
  Exiv2::IptcData stays_in_the_block;
  const bool is_whole = decode_tags(block, metadata.exif, stays_in_the_block);
  if (!metadata.exif.empty()) {
    metadata.exif_block = block;
  } else if (!is_whole) {
    notices.emplace_back("its EXIF is damaged, and was left out");
  }
}

void read_tiff_tags(std::string_view file, Metadata& metadata, Notices& notices) {
  Exiv2::ExifData all;
  if (!decode_tags(file, all, metadata.iptc)) {
    notices.emplace_back("some of its tags are damaged, and were left out");
  }
  if (std::ranges::find(all, kLayersTag, &Exiv2::Exifdatum::tag) != all.end()) {
    notices.emplace_back("its Photoshop layers were left out");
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

std::string camera_of(const Metadata& metadata) {
  std::ostringstream focal_length;
  if (const auto millimetres = number_within(metadata, "FocalLength", 0.1F, 1e5F)) {
    focal_length << *millimetres << "mm";
  }
  const std::string make = exif_text(metadata, "Make");
  const std::string model = exif_text(metadata, "Model");
  std::string camera = model.starts_with(make) ? "" : make;
  for (const std::string& part : {model, exif_text(metadata, "LensModel"), focal_length.str()}) {
    camera += (camera.empty() || part.empty() ? "" : " ") + part;
  }
  return camera;
}

bool is_marked(const Metadata& metadata) {
  return exif_text(metadata, "ProcessingSoftware").starts_with(kTool) ||
         metadata.xmp.find(kXmpNamespace) != std::string::npos;
}

std::optional<float> stops_of(const Metadata& metadata) {
  // The APEX values are in stops already. A 0 there usually stands for "unknown".
  float stops = 0;
  if (const auto seconds = number_within(metadata, "ExposureTime", 1e-7F, 1e5F)) {
    stops = std::log2(*seconds);
  } else if (const auto apex = number_within(metadata, "ShutterSpeedValue", -16, 23);
             apex && *apex != 0) {
    stops = -*apex;
  } else {
    return std::nullopt;
  }
  if (const auto f_number = number_within(metadata, "FNumber", 0.5F, 512)) {
    stops -= 2 * std::log2(*f_number);
  } else {
    stops -= number_within(metadata, "ApertureValue", -2, 18).value_or(0);
  }
  // The usual ISO tag stops at 65535, and cameras put higher values in the other.
  const auto high_iso = number_within(metadata, "RecommendedExposureIndex", 1, 1e7F);
  const auto iso = number_within(metadata, "ISOSpeedRatings", 1, high_iso ? 65534 : 1e7F);
  return stops + std::log2(iso.value_or(high_iso.value_or(1)));
}

std::string software_name(const std::string& operation) {
  return std::string(kTool) + " " + operation;
}

std::string marked_exif(const Metadata& metadata, const std::string& operation, Notices& notices,
                        size_t limit) {
  const std::string software = software_name(operation);
  const Endian endian = endian_of(metadata.exif_block);
  std::string block;
  try {
    block = with_software_appended(metadata.exif_block, software);
  } catch (const std::out_of_range&) {
    block.clear();  // there is no block, or its directory is cut short
  }
  if (!block.empty() && block.size() <= limit) {
    return block;
  }
  try {
    block = rebuilt_block(metadata.exif, endian, software);
  } catch (const std::exception&) {
    block.clear();
  }
  if (block.empty() || block.size() > limit) {
    block = rebuilt_block({}, endian, software);
  }
  notice_lost_tags(metadata.exif, block, notices);
  return block;
}

std::string marked_xmp(const Metadata& metadata, const std::string& operation, Notices& notices,
                       size_t limit) {
  std::string packet = with_operation(metadata.xmp, operation);
  if (packet.empty() || packet.size() > limit) {
    notices.emplace_back(
        "its XMP is damaged or full, and was copied without the record of this run");
    return metadata.xmp;
  }
  return packet;
}

Bytes marked_tiff(std::string_view file, const Metadata& metadata, const std::string& operation,
                  Notices& notices) {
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
  xmp.setPacket(marked_xmp(metadata, operation, notices));
  xmp.usePacket(true);

  Bytes marked;
  try {
    const Exiv2Lock lock;
    Exiv2::MemIo io;
    const auto order = endian_of(file) == Endian::kBig ? Exiv2::bigEndian : Exiv2::littleEndian;
    // The software tag is new to `file`, so Exiv2 writes to `io` and not in place.
    Exiv2::TiffParser::encode(io, bytes_of(file), file.size(), order, merged.exif, merged.iptc,
                              xmp);
    marked.assign(io.mmap(), io.mmap() + io.size());
  } catch (const std::exception&) {
    if (wanted.empty()) {
      throw;
    }
    marked = marked_tiff(file, {}, operation, notices);
  }
  notice_lost_tags(wanted, text_of(marked), notices);
  return marked;
}

}  // namespace onepass::tool
