#include "tool/look/correction.h"

#include <algorithm>
#include <cmath>

#include "tool/develop.h"
#include "tool/look/ceiling.h"
#include "tool/look/sample.h"

namespace onepass::tool {
namespace {

using calibration::Look;

// Enough to tell a share of 0.5% to within about a tenth of itself.
constexpr int kSampleSide = 192;

Harm harm_between(const Levels& before, const Levels& after, bool has_ends) {
  constexpr float kWhite = 253.5F / 255;
  constexpr float kBlack = 2.5F / 255;
  constexpr float kVisible = 8.5F / 255;
  Harm harm{.level_before = mean_level(before), .level_after = mean_level(after)};
  if (has_ends) {
    for (int y = 0; y < before.rows; ++y) {
      for (int x = 0; x < before.cols; ++x) {
        const float was = std::ranges::max(before(y, x).val);
        const float is = std::ranges::max(after(y, x).val);
        harm.clipped += was < kWhite && is >= kWhite ? 1 : 0;
        harm.crushed += was > kVisible && is < kBlack ? 1 : 0;
      }
    }
    harm.clipped /= static_cast<double>(before.total());
    harm.crushed /= static_cast<double>(before.total());
  }
  return harm;
}

void add_notices(const Outcome& outcome, Photo& photo) {
  constexpr double kNoticedShare = 0.01;
  constexpr float kNoisyStops = 4;
  const auto percent = [](double share) { return std::to_string(std::lround(100 * share)) + "%"; };
  if (outcome.harm.clipped >= kNoticedShare) {
    photo.notices.push_back("brightening clipped about " + percent(outcome.harm.clipped) +
                            " of its pixels; a darker --reference keeps more");
  }
  if (outcome.harm.crushed >= kNoticedShare) {
    photo.notices.push_back("darkening turned about " + percent(outcome.harm.crushed) +
                            " of its pixels black; a brighter --reference keeps more");
  }
  if (outcome.stops > kNoisyStops && photo.pixels.depth() != CV_32F) {
    photo.notices.push_back("it was brightened by " + counted(std::lround(outcome.stops), "stop") +
                            ", so its noise will show, and what was nearly black stays so");
  }
}

}  // namespace

Correction::Correction(const calibration::Calibration& calibration, const Options& options)
    : looks_(calibration, {}),
      wanted_(default_looks(calibration)),
      is_color_managed_(calibration.is_color_managed) {
  if (!options.reference.empty()) {
    const auto& reference = named(calibration.images, options.reference, "--reference");
    wanted_[reference.group] = look_of(calibration, reference);
  }
}

int64_t Correction::group_of(const std::string& name) const { return looks_.of(name).frame.group; }

float Correction::stops_of(const std::string& name) const {
  const Look own = looks_.of(name);
  return wanted_.at(own.frame.group).frame.exposure - own.frame.exposure;
}

Outcome Correction::correct(const std::string& name, Photo& photo) const {
  const Look own = looks_.of(name);
  const Look wanted = shared_look(own, wanted_.at(own.frame.group));
  const int depth = photo.pixels.depth();
  const auto space = ColorSpace::of(is_color_managed_ ? profile_of(photo) : "");
  const cv::Mat sample = sample_of(photo.pixels, kSampleSide);
  const Levels before = levels_of(sample, *space);
  Reading reading{space, black_of(before, depth), photo.is_srgb_converted};
  if (depth != CV_32F) {
    reading.ceiling = best_ceiling(sample, reading, own, wanted);
  }

  Outcome outcome{.stops = wanted.frame.exposure - own.frame.exposure};
  const auto would_stay = [&](const cv::Mat& pixels) {
    cv::Mat trial = pixels.clone();
    tool::correct(trial, reading, own, wanted);
    return cv::norm(trial, pixels, cv::NORM_INF) <= 1;
  };
  // The sample rules out nearly every photo.
  outcome.is_changed = depth != CV_8U || !would_stay(sample) || !would_stay(photo.pixels);
  if (outcome.is_changed) {
    tool::correct(photo.pixels, reading, own, wanted);
  }
  outcome.harm = harm_between(before, levels_of(sample_of(photo.pixels, kSampleSide), *space),
                              depth != CV_32F);
  add_notices(outcome, photo);
  if (!space->problem().empty()) {
    photo.notices.push_back(space->problem());
  }
  return outcome;
}

}  // namespace onepass::tool
