// What the fit solves for, and what it believes before it sees the photos.
//
// A photo's block is its eight colour values and its exposure. A camera's is its five vignetting
// values and four raw response values, which the three channels share. Photos come first.
// Only the first camera of a body has a response of its own.
#pragma once

#include "onepass/calibration/calibration.h"
#include "onepass/calibration/fit/block_system.h"
#include "onepass/calibration/fit/observations.h"

namespace onepass::calibration {

inline constexpr int kExposure = isp::kColorValues;
inline constexpr int kResponse = isp::kVignettingValues;

inline int64_t block_of_camera(const PhotoSet& set, int64_t camera) {
  return std::ssize(set.photos) + camera;
}

Calibration to_calibration(const PhotoSet& set, const BlockVectors& unknowns);

class Priors {
 public:
  explicit Priors(const PhotoSet& set);

  // No change of colour, EXIF's exposures, no vignetting, and a gamma of 2.2.
  [[nodiscard]] const BlockVectors& centre() const { return centre_; }

  void hold(int64_t block, int first, int count) {
    weight_.col(block).segment(first, count).setZero();
  }

  [[nodiscard]] double cost(const BlockVectors& unknowns) const;
  // Also marks the held unknowns.
  void add_to(BlockSystem& system, const BlockVectors& unknowns) const;

 private:
  struct Term {
    double cost, slope, weight;
  };
  [[nodiscard]] Term term(int value, int64_t block, double offset) const;

  // Of the difference between two tied cameras' blocks.
  [[nodiscard]] static BlockVector weight_of(const PhotoSet::Tie& tie);

  int64_t photos_;
  std::vector<PhotoSet::Tie> ties_;
  BlockVectors centre_;
  BlockVectors weight_;  // 1 / variance, or 0 where held
};

}  // namespace onepass::calibration
