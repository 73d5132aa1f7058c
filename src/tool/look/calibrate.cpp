#include "tool/look/calibrate.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "tool/develop.h"
#include "tool/look/sample.h"
#include "tool/name_index.h"

namespace onepass::tool {
namespace {

using calibration::Calibration;
using calibration::Look;

// What is kept of a photo until the fit is done: some 10 KB.
struct Glimpse {
  cv::Mat sample;
  Reading reading;
  cv::Size size;
};

Glimpse glimpse_of(const Photo& photo) {
  constexpr int kKeptSide = 64;
  constexpr int kSideForBlack = 192;
  const auto space = ColorSpace::of(profile_of(photo));
  const Levels levels = levels_of(sample_of(photo.pixels, kSideForBlack), *space);
  return {sample_of(photo.pixels, kKeptSide),
          {space, black_of(levels, photo.pixels.depth()), photo.is_srgb_converted},
          photo.pixels.size()};
}

struct Member {
  const Glimpse* glimpse;
  Look own;
};

// The change to `average` with which the corrected photos have the mean level that they have now.
float stops_that_keep_brightness(const std::vector<Member>& members, const Look& average) {
  constexpr int kMostSteps = 8;
  constexpr double kCloseStops = 0.005;
  // Enough of a long sequence to know its mean.
  constexpr size_t kMostPhotos = 500;
  // Past this, it is not the exposure that changed the photos' brightness.
  constexpr double kMostStops = 2;
  const size_t stride = (members.size() + kMostPhotos - 1) / kMostPhotos;
  const auto total_level = [&](std::optional<double> stops) {
    double total = 0;
    for (size_t index = 0; index < members.size(); index += stride) {
      const auto& [glimpse, own] = members[index];
      cv::Mat sample = glimpse->sample.clone();
      if (stops) {
        Look wanted = shared_look(own, average);
        wanted.frame.exposure += static_cast<float>(*stops);
        correct(sample, glimpse->reading, own, wanted);
      }
      total += mean_level(levels_of(sample, *glimpse->reading.space));
    }
    return total;
  };
  const double before = total_level(std::nullopt);
  double stops = 0;
  for (int step = 0; step < kMostSteps; ++step) {
    // Exact for a plain gamma. A shoulder only makes it fall short, and the next step follows.
    const double change = calibration::kUsualGamma * std::log2(before / total_level(stops));
    if (!std::isfinite(change) || std::abs(change) < kCloseStops) {
      break;
    }
    stops = std::clamp(stops + change, -kMostStops, kMostStops);
  }
  return static_cast<float>(stops);
}

}  // namespace

FittedPhotos calibrate(std::vector<Input>& inputs, const Options& options, const Visitor& visitor,
                       Report& report) {
  std::vector<Glimpse> glimpses(inputs.size());
  const auto visit = [&](int32_t index, const Photo& photo) {
    glimpses[index] = glimpse_of(photo);
    visitor(index, photo);
  };
  FittedPhotos fit = fit_photos(inputs, options, visit, report);
  Calibration& calibration = fit.calibration;

  const NameIndex places(inputs);
  std::map<int64_t, std::vector<Member>> groups;
  for (const calibration::Image& image : calibration.images) {
    const auto place = places.find(image.name);
    if (!place || glimpses[*place].sample.empty()) {
      continue;
    }
    const Glimpse& glimpse = glimpses[*place];
    if (auto& size = calibration.cameras[image.camera].size; size[0] == 0) {
      size = {glimpse.size.width, glimpse.size.height};
    }
    calibration.is_color_managed |= !glimpse.reading.space->is_srgb();
    groups[image.group].push_back({&glimpse, look_of(calibration, image)});
  }
  for (const auto& [group, average] : average_looks(calibration)) {
    const std::vector<Member>& members = groups[group];
    calibration.look_stops.resize(group + 1);
    calibration.look_stops[group] =
        members.size() > 1 ? stops_that_keep_brightness(members, average) : 0;
  }
  return fit;
}

}  // namespace onepass::tool
