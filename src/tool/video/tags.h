// What a video says of its camera, time and place, as a frame's EXIF.
#pragma once

#include <map>
#include <string>

namespace onepass::tool {

// As the file has them. Each may be empty, or nonsense, which is left out.
struct VideoTags {
  std::string make, model, lens;
  std::string focal_length;  // in millimetres, for 35 mm film
  std::string time;          // ISO 8601
  std::string place;         // ISO 6709
};

// As `new_origin` takes them.
using ExifTexts = std::map<std::string, std::string>;

// For the frame that is `seconds` into the video.
ExifTexts exif_of(const VideoTags& tags, double seconds);

}  // namespace onepass::tool
