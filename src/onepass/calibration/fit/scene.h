// The scene's points at their best for given photos and cameras, and the system that is left for
// those when the points are eliminated.
#pragma once

#include <cmath>
#include <vector>

#include "onepass/calibration/fit/prediction.h"

namespace onepass::calibration {

// Cauchy's loss, so that a highlight, a passer-by or a wrong match counts for little.
struct Loss {
  float noise;  // of one channel of a flat patch
  // Errors are shared between points, so a photo's many observations count as fewer.
  double worth;

  [[nodiscard]] float width2() const { return 9 * noise * noise; }
  [[nodiscard]] double cost(float square) const {
    return worth * 4.5 * std::log1p(square / width2());
  }
  [[nodiscard]] float weight(float square) const { return 1 / (1 + square / width2()); }
  [[nodiscard]] double precision() const { return worth / (noise * noise); }
};

class Scene {
 public:
  // Starts each point at the median of what its photos suggest.
  Scene(const PhotoSet& set, const BlockVectors& unknowns, ThreadPool& threads);

  // The same scene with its points moved to suit other unknowns.
  [[nodiscard]] Scene refitted(const BlockVectors& unknowns, const Loss& loss) const;

  [[nodiscard]] double cost(const Loss& loss) const;
  [[nodiscard]] float noise() const;
  [[nodiscard]] BlockSystem reduced_system(const Loss& loss) const;

 private:
  void measure(int64_t point);

  const PhotoSet* set_;
  ThreadPool* threads_;
  Predictor predictor_;
  std::vector<Point> points_;
  std::vector<float> squares_;  // each observation's squared error, times the trust in it
};

}  // namespace onepass::calibration
