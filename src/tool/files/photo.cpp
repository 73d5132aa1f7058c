#include "tool/files/photo.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <stdexcept>

#include "tool/files/codec.h"
#include "tool/files/mapped_file.h"
#include "tool/files/record.h"

namespace onepass::tool {
namespace {

using namespace std::string_view_literals;

// The usual one for each format comes first.
constexpr std::array<std::pair<std::string_view, Format>, 9> kExtensions{{
    {".jpg", Format::kJpeg},
    {".jpeg", Format::kJpeg},
    {".jpe", Format::kJpeg},
    {".jfif", Format::kJpeg},
    {".png", Format::kPng},
    {".tif", Format::kTiff},
    {".tiff", Format::kTiff},
    {".webp", Format::kWebp},
    {".exr", Format::kExr},
}};

struct Codec {
  std::string_view name;
  decltype(&read_jpeg) read;
  decltype(&write_jpeg) write;
  int depths;  // a bit for each OpenCV depth that it writes
};

const Codec& codec_of(Format format) {
  static constexpr std::array<Codec, 5> kInOrderOfFormat{{
      {"JPEG", read_jpeg, write_jpeg, 1 << CV_8U},
      {"PNG", read_png, write_png, 1 << CV_8U | 1 << CV_16U},
      {"TIFF", read_tiff, write_tiff, 1 << CV_8U | 1 << CV_16U | 1 << CV_32F},
      {"WebP", read_webp, write_webp, 1 << CV_8U},
      {"EXR", read_exr, write_exr, 1 << CV_32F},
  }};
  return kInOrderOfFormat.at(static_cast<size_t>(format));
}

Format format_of_content(std::string_view file) {
  static constexpr std::array<std::pair<std::string_view, Format>, 7> kSignatures{{
      {"\xff\xd8\xff", Format::kJpeg},
      {"\x89PNG\r\n\x1a\n", Format::kPng},
      {"II*\0"sv, Format::kTiff},
      {"MM\0*"sv, Format::kTiff},
      {"II+\0"sv, Format::kTiff},
      {"MM\0+"sv, Format::kTiff},
      {"v/1\x01", Format::kExr},
  }};
  for (const auto& [signature, format] : kSignatures) {
    if (file.starts_with(signature)) {
      return format;
    }
  }
  if (file.size() >= 12 && file.starts_with("RIFF") && file.substr(8, 4) == "WEBP") {
    return Format::kWebp;
  }
  throw std::runtime_error("not a JPEG, PNG, TIFF, WebP or EXR image");
}

cv::Mat read_file(const std::filesystem::path& path, Extent extent, Origin& origin,
                  Notices& notices) {
  const MappedFile file(path);
  origin.format = format_of_content(file.content());
  return codec_of(origin.format).read(file.content(), extent, origin, notices);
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

std::optional<Format> format_of_name(const std::filesystem::path& name) {
  std::string extension = name.extension().string();
  std::ranges::transform(extension, extension.begin(),
                         [](unsigned char letter) { return std::tolower(letter); });
  for (const auto& [known, format] : kExtensions) {
    if (extension == known) {
      return format;
    }
  }
  return std::nullopt;
}

std::string_view extension_of(Format format) {
  return std::ranges::find(kExtensions, format, &decltype(kExtensions)::value_type::second)->first;
}

Description describe(const std::filesystem::path& path) {
  Origin origin;
  Notices repeated_by_read_photo;
  read_file(path, Extent::kHeader, origin, repeated_by_read_photo);
  return {.size = origin.size,
          .is_float = origin.is_float,
          .passes = record_of(origin).passes,
          .capture = capture_of(origin.metadata),
          .profile = origin.metadata.profile,
          .exposure = exposure_of(origin.metadata),
          .stops = std::nullopt};
}

Photo read_photo(const std::filesystem::path& path) {
  Photo photo;
  auto origin = std::make_shared<Origin>();
  cv::Mat samples = read_file(path, Extent::kWhole, *origin, photo.notices);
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
  return photo.origin != nullptr ? photo.origin->metadata.profile : std::string_view();
}

std::vector<uint8_t> encode(Photo& photo, const Encoding& encoding) {
  CV_Assert(!photo.pixels.empty() &&
            (photo.pixels.channels() == 1 || photo.pixels.channels() == 3));
  const Origin* origin = photo.origin.get();
  const Format natural = photo.pixels.depth() == CV_32F ? Format::kExr : Format::kPng;
  const Format format = encoding.format.value_or(origin != nullptr ? origin->format : natural);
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
