// What the formats share. Each calls its own library, since cv::imdecode and cv::imencode lose
// something in every one. Samples are interleaved grey or RGB, then alpha if there is any.
#pragma once

#include <any>
#include <set>

#include "tool/files/bytes.h"
#include "tool/files/metadata.h"
#include "tool/files/photo.h"

namespace onepass::tool {

struct Origin {
  Format format = Format::kPng;
  Format written_as = Format::kPng;
  cv::Size size;
  bool is_float = false;
  bool is_premultiplied = false;
  bool is_marked = false;          // as an output, in a format whose mark is not in `metadata`
  std::optional<int> white;        // of 16-bit samples, unless the file leaves it open
  std::optional<int> orientation;  // in a format where that overrules the EXIF tag
  Metadata metadata;
  std::string implied_profile;       // for colour that the file describes without a profile
  std::any settings;                 // of a type that only the format's own file knows
  std::set<std::string> unportable;  // names for the metadata in `settings`, for a notice
  std::set<std::string> unkeepable;  // names for what no output could hold
};

struct Output {
  cv::Mat samples;
  Metadata metadata;
  const Origin* origin = nullptr;  // null unless it has the format being written
  Encoding encoding;
  int white = 65535;  // of 16-bit samples

  template <typename Settings>
  [[nodiscard]] const Settings& settings() const {
    static const Settings defaults{};
    const bool has_own = origin != nullptr && origin->settings.has_value();
    return has_own ? std::any_cast<const Settings&>(origin->settings) : defaults;
  }
};

// The EXIF block, with this tool named in it.
std::string marked_exif(const Output& output);

inline constexpr const char* kStaleCredentials =
    "its content credentials were signed for the old pixels, and will no longer verify";

enum class Extent : uint8_t { kHeader, kWhole };

// Fills in `origin`, and returns the samples if asked for the whole.
using Reader = cv::Mat(std::string_view file, Extent extent, Origin& origin, Notices& notices);
using Writer = Bytes(const Output& output, Notices& notices);

Reader read_jpeg, read_png, read_tiff, read_webp, read_exr, read_heic, read_avif, read_raw;
Writer write_jpeg, write_png, write_tiff, write_webp, write_exr, write_heic, write_avif;

struct Codec {
  Format format;
  std::string_view name;
  std::string_view extensions;  // with spaces between, and the usual one first
  bool (*has_signature)(std::string_view file);
  Reader* read;  // null in a build without its library
  Writer* write;
  int depths;                     // a bit for each OpenCV depth that it writes
  Format written_as = format;     // another if it has no writer. A reader may choose for one file.
  const char* package = nullptr;  // Debian's, if the library is optional
};

const Codec& codec_of(Format format);
// By its content, or by its name for a raw file that has no signature of its own. Throws if it is
// of no known format.
const Codec& codec_of(std::string_view file, const std::filesystem::path& name);

// Throws for an empty picture, or one of more than kMaxPixels.
cv::Size checked_size(int64_t width, int64_t height);

inline bool has_alpha(const cv::Mat& samples) { return samples.channels() % 2 == 0; }
void split_alpha(const cv::Mat& samples, Photo& photo);
cv::Mat joined_with_alpha(const Photo& photo);

// Colour under an alpha of 0 is emitted light in a premultiplied file, so division leaves it.
void divide_by_alpha(cv::Mat& samples, Notices& notices);
void multiply_by_alpha(cv::Mat& samples, bool keeps_emission);

// CV_32F to CV_16F. A finite value stays finite.
cv::Mat to_half(const cv::Mat& samples, Notices& notices);

}  // namespace onepass::tool
