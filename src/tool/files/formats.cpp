// The table of codecs. A new format is a file with its reader and writer, and a row here.
#include <algorithm>
#include <array>
#include <cctype>
#include <stdexcept>

#include "tool/files/codec.h"

namespace onepass::tool {
namespace {

using namespace std::string_view_literals;

constexpr int k8 = 1 << CV_8U;
constexpr int k16 = 1 << CV_16U;
constexpr int kFloat = 1 << CV_32F;

bool is_jpeg(std::string_view file) { return file.starts_with("\xff\xd8\xff"); }
bool is_png(std::string_view file) { return file.starts_with("\x89PNG\r\n\x1a\n"); }
bool is_exr(std::string_view file) { return file.starts_with("v/1\x01"); }

bool is_tiff(std::string_view file) {
  return is_one_of(file.substr(0, 4), {"II*\0"sv, "MM\0*"sv, "II+\0"sv, "MM\0+"sv});
}

bool is_webp(std::string_view file) {
  return file.size() >= 12 && file.starts_with("RIFF") && file.substr(8, 4) == "WEBP";
}

constexpr auto kCodecs = std::to_array<Codec>({
    {Format::kJpeg, "JPEG", ".jpg .jpeg .jpe .jfif", is_jpeg, read_jpeg, write_jpeg, k8},
    {Format::kPng, "PNG", ".png", is_png, read_png, write_png, k8 | k16},
    {Format::kTiff, "TIFF", ".tif .tiff", is_tiff, read_tiff, write_tiff, k8 | k16 | kFloat},
    {Format::kWebp, "WebP", ".webp", is_webp, read_webp, write_webp, k8},
    {Format::kExr, "EXR", ".exr", is_exr, read_exr, write_exr, kFloat},
});

}  // namespace

const Codec& codec_of(Format format) { return *std::ranges::find(kCodecs, format, &Codec::format); }

const Codec& codec_of(std::string_view file) {
  for (const Codec& codec : kCodecs) {
    if (codec.has_signature(file)) {
      return codec;
    }
  }
  throw std::runtime_error("not a " + format_names() + " image");
}

std::optional<Format> format_of_name(const std::filesystem::path& name) {
  std::string extension = name.extension().string() + " ";
  std::ranges::transform(extension, extension.begin(),
                         [](unsigned char letter) { return std::tolower(letter); });
  for (const Codec& codec : kCodecs) {
    if (extension.starts_with('.') &&
        (std::string(codec.extensions) + " ").find(extension) != std::string::npos) {
      return codec.format;
    }
  }
  return std::nullopt;
}

std::string_view extension_of(Format format) {
  const std::string_view extensions = codec_of(format).extensions;
  return extensions.substr(0, extensions.find(' '));
}

std::string format_names() {
  std::string names(kCodecs.front().name);
  for (const Codec& codec : std::span(kCodecs).subspan(1)) {
    names += (&codec == &kCodecs.back() ? " or " : ", ") + std::string(codec.name);
  }
  return names;
}

}  // namespace onepass::tool
