#include "onepass/calibration/fit/survey.h"

#include <Eigen/SparseCholesky>
#include <algorithm>
#include <map>

#include "onepass/calibration/fit/median.h"
#include "onepass/calibration/fit/prediction.h"

namespace onepass::calibration {
namespace {

// For each camera, how much `quantity` differs among the observations of a point.
struct Variation {
  double squares = 0;
  double count = 0;

  // A few observations need to differ more than many do.
  [[nodiscard]] bool exceeds(double least) const {
    constexpr double kEnough = 200;
    return squares > least * least * std::max(count, kEnough);
  }
};

template <typename Quantity>
std::vector<Variation> variation_of(const PhotoSet& set, const Quantity& quantity) {
  std::vector<Variation> cameras(set.cameras.size());
  for (int64_t point = 0; point < set.fitted.points(); ++point) {
    const auto track = set.fitted[point];
    double mean = 0;
    for (const Observation& seen : track) {
      mean += quantity(seen) / static_cast<double>(track.size());
    }
    for (const Observation& seen : track) {
      Variation& camera = cameras[set.camera_of(seen)];
      camera.squares += (quantity(seen) - mean) * (quantity(seen) - mean);
      camera.count += 1;
    }
  }
  return cameras;
}

void find_lone_photos(const PhotoSet& set, Gaps& gaps) {
  Overlaps overlaps(set);
  for (int32_t photo = 0; photo < std::ssize(set.photos); ++photo) {
    if (overlaps.observations[photo] == 0) {
      gaps.lone_photos.push_back(photo);
    } else if (overlaps.groups.leader(photo) == photo) {
      ++gaps.groups;
    }
  }
}

}  // namespace

Overlaps::Overlaps(const PhotoSet& set)
    : groups(std::ssize(set.photos)), observations(set.photos.size()) {
  for (int64_t point = 0; point < set.fitted.points(); ++point) {
    for (const Observation& seen : set.fitted[point]) {
      groups.join(seen.photo, set.fitted[point][0].photo);
      ++observations[seen.photo];
    }
  }
}

BlockVectors starting_point(const PhotoSet& set, const Priors& priors) {
  BlockVectors start = priors.centre();
  const Predictor predictor(set, start);
  std::map<std::pair<int32_t, int32_t>, std::vector<float>> differences;
  for (int64_t point = 0; point < set.fitted.points(); ++point) {
    const auto track = set.fitted[point];
    for (size_t index = 1; index < track.size(); ++index) {
      const auto [first, second] = std::minmax(track[index - 1], track[index],
                                               [](auto& a, auto& b) { return a.photo < b.photo; });
      differences[{first.photo, second.photo}].push_back(
          (predictor.point_behind(second) - predictor.point_behind(first)).mean() * kLog2E);
    }
  }

  const auto photos = static_cast<int32_t>(set.photos.size());
  std::vector<Eigen::Triplet<double>> entries;
  Eigen::VectorXd right_side = Eigen::VectorXd::Zero(photos);
  for (auto& [pair, stops] : differences) {
    const auto [first, second] = pair;
    const auto weight = static_cast<double>(stops.size());
    entries.insert(entries.end(),
                   {{first, first, weight}, {second, second, weight}, {second, first, -weight}});
    const double pull = weight * median(stops);
    right_side[second] += pull;
    right_side[first] -= pull;
  }
  for (int32_t photo = 0; photo < photos; ++photo) {
    // Just enough to settle each group's level, by EXIF where there is any.
    entries.emplace_back(photo, photo, set.photos[photo].stops ? 1e-4 : 1e-7);
  }
  Eigen::SparseMatrix<double> laplacian(photos, photos);
  laplacian.setFromTriplets(entries.begin(), entries.end());
  const Eigen::VectorXd moves =
      Eigen::SimplicialLDLT<decltype(laplacian)>(laplacian).solve(right_side);
  start.row(kExposure).head(photos) += moves.transpose();
  return start;
}

Gaps find_gaps(const PhotoSet& set, const BlockVectors& start) {
  // Vignetting shows where a point is seen at different distances from the centre, and the response
  // where it is seen at different exposures.
  constexpr double kLeastRadius2 = 0.005;
  constexpr double kLeastStops = 0.1;
  const auto radii = variation_of(set, [](const Observation& seen) -> double {
    return seen.position[0] * seen.position[0] + seen.position[1] * seen.position[1];
  });
  const auto exposures =
      variation_of(set, [&](const Observation& seen) { return start(kExposure, seen.photo); });

  Gaps gaps;
  find_lone_photos(set, gaps);
  for (int32_t camera = 0; camera < std::ssize(set.cameras); ++camera) {
    if (!radii[camera].exceeds(kLeastRadius2)) {
      gaps.cameras_without_vignetting.push_back(camera);
    }
    if (!set.cameras[camera].is_linear && !exposures[camera].exceeds(kLeastStops)) {
      gaps.cameras_without_response.push_back(camera);
    }
  }
  return gaps;
}

}  // namespace onepass::calibration
