#include "tool/look/ceiling.h"

#include <algorithm>
#include <cmath>

#include "tool/look/sample.h"

namespace onepass::tool {
namespace {

using calibration::Look;

struct Trial {
  // The mean logarithm of the slope from old values to new, up to a constant. A logarithm, so that
  // flattening a few tones costs more than softening many.
  double contrast = 0;
  double whitened = 0;  // the share that newly comes within eight levels of white
};

// `words` is a sample as CV_16UC3, and `dimmer` the same a little darker.
Trial trial_of(const cv::Mat& words, const cv::Mat& dimmer, const Reading& reading, const Look& own,
               const Look& wanted) {
  constexpr int kNearlyWhite = 247 * 257;
  constexpr float kLeastRise = 16;
  const auto corrected = [&](const cv::Mat& pixels) {
    cv::Mat copy = pixels.clone();
    correct(copy, reading, own, wanted);
    return copy;
  };
  const auto strongest = [](const cv::Mat& pixels, int index) {
    return int{std::ranges::max(pixels.ptr<cv::Vec3w>()[index].val)};
  };
  const cv::Mat upper = corrected(words);
  const cv::Mat lower = corrected(dimmer);
  const auto count = static_cast<int>(words.total());
  Trial trial;
  for (int index = 0; index < count; ++index) {
    const int value = strongest(upper, index);
    trial.contrast +=
        std::log(std::max(kLeastRise, static_cast<float>(value - strongest(lower, index))));
    trial.whitened += value >= kNearlyWhite && strongest(words, index) < kNearlyWhite ? 1 : 0;
  }
  return {trial.contrast / count, trial.whitened / count};
}

}  // namespace

float best_ceiling(const cv::Mat& sample, Reading reading, const Look& own, const Look& wanted) {
  constexpr int kSide = 96;
  constexpr int kMostSteps = 4;
  constexpr float kStep = 9.0F / 255;
  // A whole step is taken for this much more contrast, and a part of one for less.
  constexpr double kWorthwhile = 0.02;
  constexpr double kMostWhitened = 0.002;

  // Model values in 16 bits, which need no curve of the profile's and keep small differences.
  cv::Mat words;
  levels_of(sample_of(sample, kSide), *reading.space).convertTo(words, CV_16U, 65535);
  const cv::Mat dimmer = 0.98 * words;
  reading.space = reading.space->with_srgb_curves();
  reading.is_srgb_converted = false;

  float ceiling = reading.ceiling = isp::kLowestCeiling;
  Trial last = trial_of(words, dimmer, reading, own, wanted);
  double part = 1;
  for (int step = 0; step < kMostSteps && part > 0; ++step) {
    reading.ceiling += kStep;
    const Trial next = trial_of(words, dimmer, reading, own, wanted);
    const double room =
        (kMostWhitened - last.whitened) / std::max(next.whitened - last.whitened, 1e-9);
    part = std::clamp(std::min((next.contrast - last.contrast) / kWorthwhile, room), 0.0, part);
    ceiling += static_cast<float>(part) * kStep;
    last = next;
  }
  return ceiling;
}

}  // namespace onepass::tool
