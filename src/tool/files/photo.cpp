#include "tool/files/photo.h"

#include <algorithm>
#include <stdexcept>

#include "tool/files/codec.h"
#include "tool/files/mapped_file.h"
#include "tool/files/record.h"

namespace onepass::tool {
namespace {

cv::Mat read_file(const std::filesystem::path& path, Extent extent, Origin& origin,
                  Notices& notices) {
  const MappedFile file(path);
  const Codec& codec = codec_of(file.content());
  if (codec.read == nullptr) {
    throw std::runtime_error("this build cannot read " + std::string(codec.name) + ": install " +
                             std::string(codec.package) + " and build the tool again");
  }
  origin.format = codec.format;
  origin.written_as = codec.written_as;
  origin.white = 65535;
  return codec.read(file.content(), extent, origin, notices);
}

const std::string& profile_of(const Origin& origin) {
  return origin.implied_profile.empty() ? origin.metadata.profile : origin.implied_profile;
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

}  // namespace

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
          .orientation = orientation_of(origin.metadata),
          .white = origin.white};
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
  if (!origin->white) {
    origin->white = white;
  }
  if (origin->is_premultiplied) {
    divide_by_alpha(samples, photo.notices);
  }
  split_alpha(samples, photo);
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

  Output output{joined_with_alpha(photo), {}, nullptr, encoding};
  int passes = 1;
  if (origin != nullptr) {
    if (!origin->unkeepable.empty()) {
      throw std::runtime_error("an output would lose its " + joined(origin->unkeepable));
    }
    output.metadata = origin->metadata;
    passes += record_of(*origin).passes;
    if (origin->format == format) {
      output.origin = origin;
    } else if (!origin->unportable.empty()) {
      photo.notices.push_back("not carried over to " + std::string(codec.name) + ": " +
                              joined(origin->unportable));
    }
  }
  bring_up_to_date(output.metadata, photo, encoding, passes, output.origin != nullptr);
  const bool was_premultiplied = origin != nullptr && origin->is_premultiplied;
  if (has_alpha(output.samples) &&
      (format == Format::kExr || (was_premultiplied && origin->format == format))) {
    multiply_by_alpha(output.samples, was_premultiplied);
  }
  return codec.write(output, photo.notices);
}

}  // namespace onepass::tool
