// The colour that a photo should show at a point, with its derivatives by everything unknown.
#pragma once

#include <Eigen/Core>
#include <vector>

#include "onepass/calibration/fit/block_system.h"
#include "onepass/calibration/fit/observations.h"
#include "onepass/isp/image_constants.h"

namespace onepass::calibration {

// The logarithm of a point's radiance, which keeps it positive.
using Point = Eigen::Vector3f;

struct Residual {
  Eigen::Vector3f value;  // predicted less seen, in a photo's units
  Eigen::Matrix3f by_point;
};

// By the photo's block, and then its camera's.
using BlockJacobian = Eigen::Matrix<float, 3, 2 * kBlockSize>;

// How much less than a flat patch this one is worth, as a factor on its variance's reciprocal.
float trust_in(const PhotoSet& set, const Observation& seen);

class Predictor {
 public:
  Predictor(const PhotoSet& set, const BlockVectors& unknowns);

  [[nodiscard]] Residual residual(const Observation& seen, const Point& point,
                                  BlockJacobian* by_blocks = nullptr) const;

  // Roughly the point that would give this colour, leaving out the colour stage.
  [[nodiscard]] Point point_behind(const Observation& seen) const;

 private:
  struct Frame {
    isp::FrameConstants constants;
    Eigen::Matrix<float, 9, isp::kColorValues> mix_by_color;
  };
  struct Lens {
    isp::ChannelConstants constants;
    // From the sums that the response's backward makes to its raw values.
    Eigen::Matrix<float, isp::kCrfValues, isp::slot::kChannelCount> raw_by_sum;
  };

  const PhotoSet* set_;
  std::vector<Frame> frames_;
  std::vector<Lens> lenses_;
};

}  // namespace onepass::calibration
