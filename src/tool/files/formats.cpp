// The table of codecs. A new format is a file with its reader and writer, and a row here.
#include <algorithm>
#include <array>
#include <cctype>
#include <stdexcept>

#include "tool/files/codec.h"
#include "tool/files/heif_boxes.h"
#include "tool/files/tag_directory.h"

#ifdef ONEPASS_WITHOUT_LIBHEIF
#define IF_LIBHEIF(function) nullptr
#else
#define IF_LIBHEIF(function) function
#endif
#ifdef ONEPASS_WITHOUT_LIBAVIF
#define IF_LIBAVIF(function) nullptr
#else
#define IF_LIBAVIF(function) function
#endif
#ifdef ONEPASS_WITHOUT_LIBRAW
#define IF_LIBRAW(function) nullptr
#else
#define IF_LIBRAW(function) function
#endif

namespace onepass::tool {
namespace {

using namespace std::string_view_literals;

constexpr int k8 = 1 << CV_8U;
constexpr int k16 = 1 << CV_16U;
constexpr int kFloat = 1 << CV_32F;

bool is_jpeg(std::string_view file) { return file.starts_with("\xff\xd8\xff"); }
bool is_png(std::string_view file) { return file.starts_with("\x89PNG\r\n\x1a\n"); }
bool is_exr(std::string_view file) { return file.starts_with("v/1\x01"); }

bool is_raw(std::string_view file) {
  const bool is_cr2 = file.starts_with("II*\0\x10\0\0\0CR"sv);
  return is_cr2 || has_sensor_data(file) || heif::has_brand(file, {"crx "}) ||
         is_one_of(file.substr(0, 4), {"FUJI", "IIRO", "IIRS", "MMOR", "IIU\0"sv, "\0MRM"sv});
}

bool is_tiff(std::string_view file) {
  return is_one_of(file.substr(0, 4), {"II*\0"sv, "MM\0*"sv, "II+\0"sv, "MM\0+"sv}) &&
         !is_raw(file);
}

bool is_avif(std::string_view file) { return heif::has_brand(file, {"avif", "avis"}); }

bool is_heic(std::string_view file) {
  return heif::has_brand(file, {"heic", "heix", "hevc", "hevx", "mif1", "msf1"}) && !is_avif(file);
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
    {Format::kHeic, "HEIC", ".heic .heif .hif", is_heic, IF_LIBHEIF(read_heic),
     IF_LIBHEIF(write_heic), k8 | k16, Format::kHeic, "libheif-dev"},
    {Format::kAvif, "AVIF", ".avif", is_avif, IF_LIBAVIF(read_avif), IF_LIBAVIF(write_avif),
     k8 | k16, Format::kAvif, "libavif-dev"},
    {Format::kRaw, "camera raw",
     ".dng .3fr .arw .cr2 .cr3 .crw .dcr .erf .fff .iiq .kdc .mef .mos .mrw .nef .nrw .orf .pef "
     ".raf .rw2 .rwl .sr2 .srf .srw",
     is_raw, IF_LIBRAW(read_raw), nullptr, 0, Format::kTiff, "libraw-dev"},
});

}  // namespace

const Codec& codec_of(Format format) { return *std::ranges::find(kCodecs, format, &Codec::format); }

const Codec& codec_of(std::string_view file, const std::filesystem::path& name) {
  const auto* codec =
      std::ranges::find_if(kCodecs, [&](const Codec& row) { return row.has_signature(file); });
  const bool is_unknown = codec == kCodecs.end();
  if ((is_unknown || codec->format == Format::kTiff) && format_of_name(name) == Format::kRaw) {
    return codec_of(Format::kRaw);
  }
  if (is_unknown) {
    throw std::runtime_error("not a " + format_names() + " image");
  }
  return *codec;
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
