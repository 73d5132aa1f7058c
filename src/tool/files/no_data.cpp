#include "tool/files/no_data.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "tool/files/codec.h"

namespace onepass::tool {
namespace {

constexpr uint16_t kNoDataTag = 42113;

int colours_of(const cv::Mat& samples) { return samples.channels() - (has_alpha(samples) ? 1 : 0); }

bool can_hold(const cv::Mat& samples, double value) {
  return samples.depth() == CV_32F ||
         (value >= 0 && value <= full_scale(samples.depth()) && value == std::floor(value));
}

cv::Mat where_colours_are(double value, const std::vector<cv::Mat>& planes, int colours) {
  cv::Mat all = planes[0] == value;
  for (int c = 1; c < colours; ++c) {
    all &= planes[c] == value;
  }
  return all;
}

double next_to(double value, int depth) {
  if (depth != CV_32F) {
    return value > 0 ? value - 1 : 1;
  }
  return value != 0 ? std::nextafter(static_cast<float>(value), 0.0F)
                    : std::numeric_limits<float>::min();
}

}  // namespace

std::optional<NoData> NoData::find(const Metadata& metadata, const cv::Mat& samples) {
  const auto tag = std::ranges::find(metadata.exif, kNoDataTag, &Exiv2::Exifdatum::tag);
  double value = 0;
  // "nan" is not read, and need not be: such pixels pass through unchanged.
  if (tag == metadata.exif.end() || !(std::istringstream(tag->toString()) >> value) ||
      !can_hold(samples, value)) {
    return std::nullopt;
  }
  std::vector<cv::Mat> planes;
  cv::split(samples, planes);
  NoData found;
  found.value_ = static_cast<float>(value);
  found.is_empty_ = where_colours_are(found.value_, planes, colours_of(samples));
  return found;
}

cv::Mat NoData::marked(const cv::Mat& samples) const {
  if (!can_hold(samples, value_)) {
    throw std::runtime_error("an output of this depth would lose its no-data value");
  }
  std::vector<cv::Mat> planes;
  cv::split(samples, planes);
  // A highlight that has clipped to the value would be a hole in the map.
  const cv::Mat looks_empty = where_colours_are(value_, planes, colours_of(samples));
  for (int c = 0; c < colours_of(samples); ++c) {
    planes[c].setTo(next_to(value_, samples.depth()), looks_empty);
    planes[c].setTo(value_, is_empty_);
  }
  cv::Mat result;
  cv::merge(planes, result);
  return result;
}

}  // namespace onepass::tool
