// Photos in memory, and reading and writing their files so that only the colours change.
// Every function here may run on several threads at once, prints nothing, and throws a
// std::exception whose message names the cause but not the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <opencv2/core.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace onepass::tool {

inline constexpr int64_t kMaxPixels = int64_t{1} << 28;

enum class Format : uint8_t { kJpeg, kPng, kTiff, kWebp, kExr };

// By extension, in any letter case. Reading goes by the content instead.
std::optional<Format> format_of_name(const std::filesystem::path& name);
std::string_view extension_of(Format format);

// What a file says of itself, without decoding it.
struct Description {
  cv::Size size;  // as stored, whatever the orientation tag says
  bool is_float = false;
  bool is_output = false;  // of this tool
  // Make, model, lens and focal length, as far as EXIF has them.
  std::string camera;
  // log2(shutter * ISO / f-number^2). Absent without a shutter time, and in this tool's own
  // outputs, whose EXIF no longer describes their brightness.
  std::optional<float> stops;
};

Description describe(const std::filesystem::path& path);

// White, and opaque, at one of OpenCV's depths.
inline double full_scale(int depth) {
  if (depth == CV_8U) {
    return 255;
  }
  return depth == CV_16U ? 65535 : 1;
}

// How the file was encoded, and its metadata.
struct Origin;

struct Photo {
  // Grey or RGB, in the stored layout, not multiplied by alpha. CV_8U, CV_16U or CV_32F.
  cv::Mat pixels;
  cv::Mat alpha;                         // empty, or one channel of the same size and depth
  std::shared_ptr<const Origin> origin;  // null for a picture that came from no file
  // What the user should hear about, such as a palette that became RGB.
  std::vector<std::string> notices;
};

Photo read_photo(const std::filesystem::path& path);

struct Encoding {
  // The origin's by default. Otherwise PNG or TIFF for CV_16U pixels, or EXR for CV_32F.
  std::optional<Format> format;
  // Recorded in the file: "correct", "apply", "undo" or "lut".
  std::string operation;
  // A colour profile no longer describes pixels that have become linear, or stopped being so.
  bool keeps_profile = true;
};

// The bytes of the whole file. Adds a notice for anything that the file cannot keep.
std::vector<uint8_t> encode(Photo& photo, const Encoding& encoding);

}  // namespace onepass::tool
