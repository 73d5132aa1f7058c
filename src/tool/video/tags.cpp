#include "tool/video/tags.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <ctime>
#include <regex>

namespace onepass::tool {
namespace {

void add_time(const std::string& text, double seconds, ExifTexts& exif) {
  static const std::regex kRest(R"((\.\d{1,9})?(?:(Z)|([+-]\d\d):?(\d\d))?)");
  constexpr double kYear = 365 * 24 * 3600;
  std::tm time{};
  const char* rest = strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &time);
  std::cmatch parts;
  // A clock that was never set gives 1904 or 1970.
  if (rest == nullptr || time.tm_year <= 70 || !std::regex_match(rest, parts, kRest)) {
    return;
  }
  const double later = std::clamp(seconds, 0.0, kYear) + std::stod("0" + parts[1].str());
  const int64_t milliseconds = std::llround(1000 * later);
  const std::time_t whole = timegm(&time) + milliseconds / 1000;
  std::array<char, 32> date{};
  std::strftime(date.data(), date.size(), "%Y:%m:%d %H:%M:%S", gmtime_r(&whole, &time));
  exif["Exif.Photo.DateTimeOriginal"] = std::string(date.data());
  exif["Exif.Photo.SubSecTimeOriginal"] = std::to_string(1000 + milliseconds % 1000).substr(1);
  if (parts[2].matched || parts[3].matched) {
    exif["Exif.Photo.OffsetTimeOriginal"] =
        parts[2].matched ? "+00:00" : parts[3].str() + ":" + parts[4].str();
  }
}

// The count of digits before the point tells degrees from degrees with minutes, or seconds too.
double degrees_of(const std::string& text, size_t degree_digits) {
  const size_t digits = std::min(text.find('.'), text.size());
  double value = std::stod(text);
  double degrees = 0;
  for (size_t left = digits; left >= degree_digits + 2; left -= 2) {
    degrees = (degrees + std::fmod(value, 100)) / 60;
    value = std::floor(value / 100);
  }
  return value + degrees;
}

std::string sexagesimal(double degrees) {
  const int64_t parts = std::llround(degrees * 36'000'000);
  return std::to_string(parts / 36'000'000) + "/1 " + std::to_string(parts / 600'000 % 60) + "/1 " +
         std::to_string(parts % 600'000) + "/10000";
}

void add_place(const std::string& text, ExifTexts& exif) {
  static const std::regex kPlace(
      R"(^([+-])(\d{1,6}(?:\.\d+)?)([+-])(\d{1,7}(?:\.\d+)?)(?:([+-])(\d{1,5}(?:\.\d+)?))?)");
  std::smatch parts;
  if (!std::regex_search(text, parts, kPlace)) {
    return;
  }
  const double latitude = degrees_of(parts[2], 2);
  const double longitude = degrees_of(parts[4], 3);
  // Cameras with no fix write zeros.
  if (latitude > 90 || longitude > 180 || latitude + longitude == 0) {
    return;
  }
  exif["Exif.GPSInfo.GPSVersionID"] = "2 3 0 0";
  exif["Exif.GPSInfo.GPSLatitudeRef"] = parts[1] == "+" ? "N" : "S";
  exif["Exif.GPSInfo.GPSLatitude"] = sexagesimal(latitude);
  exif["Exif.GPSInfo.GPSLongitudeRef"] = parts[3] == "+" ? "E" : "W";
  exif["Exif.GPSInfo.GPSLongitude"] = sexagesimal(longitude);
  if (parts[5].matched) {
    exif["Exif.GPSInfo.GPSAltitudeRef"] = parts[5] == "+" ? "0" : "1";
    exif["Exif.GPSInfo.GPSAltitude"] =
        std::to_string(std::lround(1000 * std::stod(parts[6]))) + "/1000";
  }
}

}  // namespace

ExifTexts exif_of(const VideoTags& tags, double seconds) {
  ExifTexts exif;
  for (const auto& [key, text] : {std::pair{"Exif.Image.Make", tags.make},
                                  {"Exif.Image.Model", tags.model},
                                  {"Exif.Photo.LensModel", tags.lens}}) {
    if (!text.empty()) {
      exif[key] = text;
    }
  }
  uint16_t millimetres = 0;
  std::from_chars(tags.focal_length.data(), tags.focal_length.data() + tags.focal_length.size(),
                  millimetres);
  if (millimetres > 0) {
    exif["Exif.Photo.FocalLengthIn35mmFilm"] = std::to_string(millimetres);
  }
  add_time(tags.time, seconds, exif);
  add_place(tags.place, exif);
  return exif;
}

}  // namespace onepass::tool
