// Photos in memory, and reading and writing their files so that only the colours change.
// Every function here may run on several threads at once, prints nothing, and throws a
// std::exception whose message names the cause but not the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <opencv2/core.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tool/files/capture.h"

namespace onepass::tool {

inline constexpr int64_t kMaxPixels = int64_t{1} << 28;

enum class Format : uint8_t { kJpeg, kPng, kTiff, kWebp, kExr, kHeic, kAvif, kRaw };

// By extension, in any letter case. Reading goes by the content instead.
std::optional<Format> format_of_name(const std::filesystem::path& name);
std::string_view extension_of(Format format);
// For a message: "JPEG, PNG, ... or EXR".
std::string format_names();

// The settings that EXIF records, each as the stops of light that it adds.
struct Exposure {
  std::optional<float> shutter, sensitivity, aperture;
};

// What a file says of itself, without decoding it.
struct Description {
  cv::Size size;  // as stored, whatever the orientation tag says
  bool is_float = false;
  int passes = 0;  // through this tool; an original has had none
  Capture capture;
  std::string profile;  // ICC. Without one it is sRGB, or linear if it is floats.
  Exposure exposure;
  // Its exposure by EXIF, up to a constant that its set shares. `describe` leaves it out.
  std::optional<float> stops;
  Format format = Format::kPng;  // of its content
  // What `encode` makes of it by default. Only if that is `format` can a copy of the file serve as
  // its output.
  Format written_as = Format::kPng;
  int orientation = 1;  // how a viewer turns the stored picture, as EXIF numbers it from 1 to 8
  // The stored value of white. It is absent for 16-bit samples of which fewer bits may be in use.
  std::optional<int> white = 65535;
  std::string body;  // the camera's make and model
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
  // For its exposure tags, if they should change.
  std::optional<double> shutter_seconds;
  // Whether `apply` took the camera model's values through the sRGB curve, to suit the depth.
  bool is_srgb_converted = false;
  // What the user should hear about, such as a palette that became RGB.
  std::vector<std::string> notices;
};

// `white` is for a file that does not state its own. Samples are scaled so that white is full
// scale, and `encode` scales them back.
Photo read_photo(const std::filesystem::path& path, std::optional<int> white = std::nullopt);

// For pixels that come from no photo file, such as a video's frames. `tags` has EXIF values as
// text, by Exiv2's keys: {"Exif.GPSInfo.GPSLatitude", "30/1 19/1 87/2"}.
std::shared_ptr<const Origin> new_origin(Format format, cv::Size size,
                                         const std::map<std::string, std::string>& tags,
                                         std::string profile);
Description describe(const Origin& origin);

// The ICC profile that describes its pixels, or nothing.
std::string_view profile_of(const Photo& photo);
// The one that `undo` set aside, and that `apply` puts back, or nothing.
std::string recorded_profile_of(const Photo& photo);

struct Encoding {
  // The origin's `written_as` by default. Otherwise PNG or TIFF for CV_16U pixels, or EXR for
  // CV_32F.
  std::optional<Format> format;
  // Recorded in the file: "correct", "apply", "undo" or "lut".
  std::string operation;
  // A colour profile no longer describes pixels that have become linear, or stopped being so.
  bool keeps_profile = true;
};

// The bytes of the whole file. It throws if something that the origin holds would be lost, unless
// another format was asked for and has no place for it, which gets a notice.
std::vector<uint8_t> encode(Photo& photo, const Encoding& encoding);

}  // namespace onepass::tool
