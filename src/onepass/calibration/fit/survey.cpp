#include "onepass/calibration/fit/survey.h"

#include <Eigen/IterativeLinearSolvers>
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

// Points at which it is exactly the same, as on a tripod's grid, do not water down the others.
template <typename Quantity>
std::vector<Variation> variation_of(const PhotoSet& set, const Quantity& quantity) {
  std::vector<Variation> cameras(set.cameras.size());
  for (int64_t point = 0; point < set.fitted.points(); ++point) {
    const auto track = set.fitted[point];
    if (std::ranges::adjacent_find(track, std::not_equal_to(), quantity) == track.end()) {
      continue;
    }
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

// Vignetting shows where a point is seen at different distances from the centre. Failing that, a
// setting takes after one that it is tied to. On a tripod, only the difference between apertures
// shows, so the narrowest is taken to have none.
std::vector<bool> shows_vignetting(const PhotoSet& set) {
  constexpr double kLeastRadius2 = 0.005;
  const auto radii = variation_of(set, [](const Observation& seen) -> double {
    return seen.position[0] * seen.position[0] + seen.position[1] * seen.position[1];
  });
  std::vector<bool> by_itself(set.cameras.size());
  for (size_t camera = 0; camera < radii.size(); ++camera) {
    by_itself[camera] = radii[camera].exceeds(kLeastRadius2);
  }
  std::vector<bool> shows = by_itself;
  for (const auto& [first, second, distance] : set.ties) {
    if (by_itself[first] || by_itself[second]) {
      shows[first] = shows[second] = true;
    }
  }
  Groups sharing_points(std::ssize(set.cameras));
  for (int64_t point = 0; point < set.fitted.points(); ++point) {
    for (const Observation& seen : set.fitted[point]) {
      sharing_points.join(set.camera_of(seen), set.camera_of(set.fitted[point][0]));
    }
  }
  for (int32_t camera = 0; camera < std::ssize(shows); ++camera) {
    const auto narrowest = set.cameras[camera].stopped_down;
    if (narrowest && sharing_points.leader(*narrowest) == sharing_points.leader(camera)) {
      shows[camera] = true;
    }
  }
  return shows;
}

// The response shows where a point is seen at different exposures, by any camera of the body.
std::vector<bool> shows_response(const PhotoSet& set, const BlockVectors& start) {
  constexpr double kLeastStops = 0.1;
  const auto cameras =
      variation_of(set, [&](const Observation& seen) { return start(kExposure, seen.photo); });
  std::vector<Variation> bodies(cameras.size());
  for (int32_t camera = 0; camera < std::ssize(cameras); ++camera) {
    bodies[set.body_of(camera)].squares += cameras[camera].squares;
    bodies[set.body_of(camera)].count += cameras[camera].count;
  }
  std::vector<bool> shows(cameras.size());
  for (int32_t camera = 0; camera < std::ssize(cameras); ++camera) {
    shows[camera] = bodies[set.body_of(camera)].exceeds(kLeastStops);
  }
  return shows;
}

// Moves each group as a whole, so that on average it stays where EXIF puts it, or else at 0.
void keep_levels(const PhotoSet& set, Eigen::VectorXd& moves) {
  const std::vector<int64_t> groups = Overlaps(set).groups.numbers();
  Eigen::Array2Xd sums = Eigen::Array2Xd::Zero(2, moves.size());
  for (int64_t photo = 0; photo < moves.size(); ++photo) {
    sums.col(groups[photo]) +=
        (set.photos[photo].stops ? 1 : 1e-3) * Eigen::Array2d(moves[photo], 1);
  }
  for (int64_t photo = 0; photo < moves.size(); ++photo) {
    moves[photo] -= sums(0, groups[photo]) / sums(1, groups[photo]);
  }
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
    entries.emplace_back(photo, photo, 1e-7);  // so that the system has one solution
  }
  Eigen::SparseMatrix<double> laplacian(photos, photos);
  laplacian.setFromTriplets(entries.begin(), entries.end());
  // Factorising it would take the cube of a time-lapse's length.
  Eigen::ConjugateGradient<decltype(laplacian)> solver(laplacian);
  Eigen::VectorXd moves = solver.setTolerance(1e-6).solve(right_side);
  keep_levels(set, moves);
  start.row(kExposure).head(photos) += moves.transpose();
  return start;
}

Gaps find_gaps(const PhotoSet& set, const BlockVectors& start) {
  const std::vector<bool> has_vignetting = shows_vignetting(set);
  const std::vector<bool> has_response = shows_response(set, start);
  Gaps gaps;
  find_lone_photos(set, gaps);
  for (int32_t camera = 0; camera < std::ssize(set.cameras); ++camera) {
    if (set.cameras[camera].has_vignetting && !has_vignetting[camera]) {
      gaps.cameras_without_vignetting.push_back(camera);
    }
    if (!set.cameras[camera].is_linear && !has_response[camera]) {
      gaps.cameras_without_response.push_back(camera);
    }
  }
  return gaps;
}

}  // namespace onepass::calibration
