#include "tool/files/photo.h"

#include <algorithm>
#include <stdexcept>

#include "tool/files/codec.h"
#include "tool/files/library_messages.h"
#include "tool/files/mapped_file.h"
#include "tool/files/previews.h"
#include "tool/files/profiles.h"
#include "tool/files/record.h"
#include "tool/files/tag_directory.h"

namespace onepass::tool {
namespace {

cv::Mat read_file(const std::filesystem::path& path, Extent extent, Origin& origin,
                  Notices& notices) {
  const MappedFile file(path);
  const Codec& codec = codec_of(file.content(), path);
  if (codec.read == nullptr) {
    throw std::runtime_error("this build cannot read " + std::string(codec.name) + ": install " +
                             std::string(codec.package) + " and build the tool again");
  }
  origin.format = codec.format;
  origin.written_as = codec.written_as;
  origin.white = 65535;
  LibraryMessages messages;
  cv::Mat samples = codec.read(file.content(), extent, origin, notices);
  if (const std::string message = messages.first_line(); !message.empty()) {
    notices.push_back("may be damaged (" + printable(message) + ")");
  }
  if (origin.format == Format::kJpeg && origin.metadata.profile.empty() &&
      says_adobe_rgb(origin.metadata)) {
    origin.implied_profile = adobe_rgb_profile();
  }
  return samples;
}

const std::string& profile_of(const Origin& origin) {
  return origin.implied_profile.empty() ? origin.metadata.profile : origin.implied_profile;
}

std::string body_of(const Metadata& metadata) {
  const std::string make = exif_text(metadata, "Make");
  const std::string model = exif_text(metadata, "Model");
  return model.starts_with(make) ? model : make + (model.empty() ? "" : " ") + model;
}

Record record_of(const Origin& origin) {
  Record record = record_of(origin.metadata);
  record.passes = std::max(record.passes, origin.is_marked ? 1 : 0);
  return record;
}

std::string joined(const std::set<std::string>& names) {
  std::string list;
  for (const std::string& name : names) {
    list += (list.empty() ? "" : ", ") + name;
  }
  return list;
}

// Returns the white that it went by.
int stretch_to_full_scale(Photo& photo, int white) {
  if (photo.pixels.depth() != CV_16U || white == 65535) {
    return 65535;
  }
  if (cv::norm(photo.pixels, cv::NORM_INF) > white) {
    photo.notices.push_back("it has values above its stated white of " + std::to_string(white) +
                            ", so all 16 bits were used");
    return 65535;
  }
  photo.pixels.convertTo(photo.pixels, -1, 65535.0 / white);
  return white;
}

// In its own format a corrected photo keeps its white. Other outputs use all their bits.
void set_samples(Output& output, const Photo& photo) {
  Photo stored;
  stored.alpha = photo.alpha;
  if (output.origin != nullptr && output.encoding.keeps_profile) {
    output.white = output.origin->white.value_or(65535);
  }
  if (output.white == 65535) {
    stored.pixels = photo.pixels;
  } else {
    photo.pixels.convertTo(stored.pixels, -1, output.white / 65535.0);
  }
  output.samples = joined_with_alpha(stored);
}

}  // namespace

std::string marked_exif(const Output& output) {
  return with_processing_software(output.metadata.exif_block,
                                  software_name(output.encoding.operation));
}

Description describe(const Origin& origin) {
  return {.size = origin.size,
          .is_float = origin.is_float,
          .passes = record_of(origin).passes,
          .capture = capture_of(origin.metadata),
          .profile = profile_of(origin),
          .exposure = exposure_of(origin.metadata),
          .stops = std::nullopt,
          .format = origin.format,
          .written_as = origin.written_as,
          .orientation = origin.orientation.value_or(orientation_of(origin.metadata)),
          .white = origin.white,
          .body = body_of(origin.metadata)};
}

Description describe(const std::filesystem::path& path) {
  Origin origin;
  Notices repeated_by_read_photo;
  read_file(path, Extent::kHeader, origin, repeated_by_read_photo);
  return describe(origin);
}

std::shared_ptr<const Origin> new_origin(Format format, cv::Size size,
                                         const std::map<std::string, std::string>& tags,
                                         std::string profile) {
  auto origin = std::make_shared<Origin>();
  origin->format = origin->written_as = format;
  origin->size = size;
  origin->white = 65535;
  origin->metadata.profile = std::move(profile);
  for (const auto& [key, value] : tags) {
    origin->metadata.exif[key] = value;
  }
  return origin;
}

Photo read_photo(const std::filesystem::path& path, std::optional<int> white) {
  Photo photo;
  auto origin = std::make_shared<Origin>();
  cv::Mat samples = read_file(path, Extent::kWhole, *origin, photo.notices);
  if (origin->is_premultiplied) {
    divide_by_alpha(samples, photo.notices);
  }
  split_alpha(samples, photo);
  origin->white = stretch_to_full_scale(photo, origin->white.value_or(white.value_or(65535)));
  if (format_of_name(path).value_or(origin->format) != origin->format) {
    photo.notices.push_back("its content is " + std::string(codec_of(origin->format).name) +
                            ", whatever its name says");
  }
  photo.is_srgb_converted = record_of(*origin).is_srgb_converted;
  photo.origin = std::move(origin);
  return photo;
}

std::string_view profile_of(const Photo& photo) {
  return photo.origin != nullptr ? profile_of(*photo.origin) : std::string_view();
}

std::string recorded_profile_of(const Photo& photo) {
  return photo.origin != nullptr ? from_hex(record_of(*photo.origin).profile) : "";
}

std::vector<uint8_t> encode(Photo& photo, const Encoding& encoding) {
  CV_Assert(!photo.pixels.empty() &&
            (photo.pixels.channels() == 1 || photo.pixels.channels() == 3));
  const Origin* origin = photo.origin.get();
  const Format natural = photo.pixels.depth() == CV_32F ? Format::kExr : Format::kPng;
  const Format format = encoding.format.value_or(origin != nullptr ? origin->written_as : natural);
  const Codec& codec = codec_of(format);
  if ((codec.depths & 1 << photo.pixels.depth()) == 0) {
    throw std::invalid_argument(std::string(codec.name) + " cannot hold pixels of this depth");
  }

  Output output{{}, {}, nullptr, encoding};
  int passes = 1;
  if (origin != nullptr) {
    if (!origin->unkeepable.empty()) {
      throw std::runtime_error("an output would lose its " + joined(origin->unkeepable));
    }
    output.metadata = origin->metadata;
    // `undo` sets the profile aside, for `apply` to put back. An implied one is for RGB only.
    if ((origin->format != format || encoding.operation == "undo") &&
        photo.pixels.channels() == 3) {
      output.metadata.profile = profile_of(*origin);
    }
    passes += record_of(*origin).passes;
    if (origin->format == format) {
      output.origin = origin;
    } else if (origin->orientation && origin->orientation != orientation_of(output.metadata)) {
      set_orientation(output.metadata, *origin->orientation);
    }
    if (output.origin == nullptr && !origin->unportable.empty()) {
      photo.notices.push_back("not carried over to " + std::string(codec.name) + ": " +
                              joined(origin->unportable));
    }
  }
  bring_up_to_date(output.metadata, photo, encoding, passes, output.origin != nullptr);
  if (!output.metadata.exif_block.empty()) {
    renew_exif_thumbnail(output.metadata.exif_block, photo.pixels);
  } else if (format != Format::kTiff) {
    output.metadata.exif_block = exif_block_of(output.metadata.exif, photo.notices);
  }
  set_samples(output, photo);
  const bool was_premultiplied = origin != nullptr && origin->is_premultiplied;
  if (has_alpha(output.samples) &&
      (format == Format::kExr || (was_premultiplied && origin->format == format))) {
    multiply_by_alpha(output.samples, was_premultiplied);
  }
  return codec.write(output, photo.notices);
}

}  // namespace onepass::tool
