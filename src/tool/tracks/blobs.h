// The light and dark spots of a picture at every scale, found by differences of Gaussians as in
// Lowe's SIFT.
#pragma once

#include <array>
#include <opencv2/core.hpp>
#include <vector>

namespace onepass::tool {

// In the picture's pixels, of which the first has its centre at (0, 0).
struct Blob {
  cv::Point2f place;
  float scale;  // the standard deviation of the Gaussian that fits it
  float contrast;
  int level;  // of the scale space
};

class ScaleSpace {
 public:
  struct Level {
    cv::Mat_<float> picture;
    float step;  // from one of its pixels to the next, in the first picture's
  };

  // Takes values of about 0 to 1. It reuses the memory of the last picture's levels, since fresh
  // pages would cost as much as the blurring.
  std::vector<Blob> find_blobs(const cv::Mat_<float>& picture);

  // The last picture, blurred to about the blob's scale.
  [[nodiscard]] const Level& level_of(const Blob& blob) const { return levels_[blob.level]; }

 private:
  static constexpr int kLevelsPerOctave = 3;

  struct Octave {
    std::array<cv::Mat_<float>, kLevelsPerOctave + 3> gaussians;
    std::array<cv::Mat_<float>, kLevelsPerOctave + 2> differences;
  };

  static float scale_at(float layer);

  std::vector<Octave> octaves_;
  std::vector<Level> levels_;
};

}  // namespace onepass::tool
