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
  cv::Size size;
  bool is_float = false;
  bool is_premultiplied = false;
  bool is_marked = false;  // as an output, in a format whose mark is not in `metadata`
  Metadata metadata;
  std::any settings;                 // of a type that only the format's own file knows
  std::set<std::string> unportable;  // names for the metadata in `settings`, for a notice
  std::set<std::string> unkeepable;  // names for what no output could hold
};

struct Output {
  cv::Mat samples;
  Metadata metadata;
  const Origin* origin = nullptr;  // null unless it has the format being written
  Encoding encoding;

  template <typename Settings>
  [[nodiscard]] const Settings& settings() const {
    static const Settings defaults{};
    return origin != nullptr ? std::any_cast<const Settings&>(origin->settings) : defaults;
  }
};

inline constexpr const char* kStaleCredentials =
    "its content credentials were signed for the old pixels, and will no longer verify";

enum class Extent : uint8_t { kHeader, kWhole };

// Each fills in `origin`, and returns the samples if asked for the whole.
cv::Mat read_jpeg(std::string_view file, Extent extent, Origin& origin, Notices& notices);
cv::Mat read_png(std::string_view file, Extent extent, Origin& origin, Notices& notices);
cv::Mat read_tiff(std::string_view file, Extent extent, Origin& origin, Notices& notices);
cv::Mat read_webp(std::string_view file, Extent extent, Origin& origin, Notices& notices);
cv::Mat read_exr(std::string_view file, Extent extent, Origin& origin, Notices& notices);

Bytes write_jpeg(const Output& output, Notices& notices);
Bytes write_png(const Output& output, Notices& notices);
Bytes write_tiff(const Output& output, Notices& notices);
Bytes write_webp(const Output& output, Notices& notices);
Bytes write_exr(const Output& output, Notices& notices);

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
