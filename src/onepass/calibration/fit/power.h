// Raising all radiance to a power multiplies every exposure by it, and the response nearly makes up
// for that. Which power fits best then depends only on how a real response departs from the
// model's, and can be out by a factor of two. So something else has to fix it.
#pragma once

#include <optional>

#include "onepass/calibration/fit/fit.h"
#include "onepass/calibration/fit/survey.h"

namespace onepass::calibration {

// Where EXIF agrees with a camera's photos up to a plausible factor, their exposures must rise with
// it one for one. Failing that and a linear camera, one response gets the usual mid-tone contrast.
class PowerPrior {
 public:
  PowerPrior(const PhotoSet& set, const Gaps& gaps, const BlockVectors& start);

  [[nodiscard]] bool is_assumed() const { return assumed_block_.has_value(); }

  [[nodiscard]] double cost(const BlockVectors& unknowns) const;
  void add_to(BlockSystem& system, const BlockVectors& unknowns) const;

 private:
  [[nodiscard]] Eigen::VectorXd residuals(const BlockVectors& unknowns) const;

  Eigen::SparseMatrix<double> exif_slopes_;  // a row for each camera that has one
  std::optional<int64_t> assumed_block_;
};

}  // namespace onepass::calibration
