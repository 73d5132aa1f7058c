// What a COLMAP model says of where each photo shows each point. Poses and lenses are not needed.
#pragma once

#include <cstdint>
#include <filesystem>
#include <opencv2/core/types.hpp>
#include <string>
#include <vector>

namespace onepass::tool {

struct ColmapImage {
  struct Point {
    cv::Point2f place;
    uint64_t id;
  };

  std::string name;
  uint32_t camera = 0;
  cv::Size size;
  bool is_equirectangular = false;
  std::vector<Point> points;
};

// Binary or text, in `folder` or its sparse. Of the numbered models there, it takes the one with
// the most photos. There is at least one point.
std::vector<ColmapImage> read_colmap_model(const std::filesystem::path& folder);

}  // namespace onepass::tool
