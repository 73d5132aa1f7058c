// The value by which a georeferenced TIFF marks the pixels that lie outside its survey.
#pragma once

#include <opencv2/core.hpp>
#include <optional>

#include "tool/files/metadata.h"

namespace onepass::tool {

class NoData {
 public:
  // Nothing unless the file declares such a value, as GDAL does, and its samples can hold it.
  static std::optional<NoData> find(const Metadata& metadata, const cv::Mat& samples);

  // A copy in which just the original's empty pixels have the value in all their colours.
  [[nodiscard]] cv::Mat marked(const cv::Mat& samples) const;

 private:
  double value_ = 0;
  cv::Mat is_empty_;
};

}  // namespace onepass::tool
