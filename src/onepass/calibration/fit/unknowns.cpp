#include "onepass/calibration/fit/unknowns.h"

#include <array>
#include <cmath>
#include <limits>

#include "onepass/calibration/look.h"

namespace onepass::calibration {
namespace {

using Values = std::array<double, kBlockSize>;

constexpr double kExifStops = 0.05;  // how far EXIF is usually out
constexpr double kUnknownStops = 4;  // how far a photo without it may be from the others
// Cameras differ more in white balance, which is the last pair, than in their primaries.
constexpr Values kPhotoSpread{1, 1, 1, 1, 1, 1, 10, 10, kUnknownStops};
constexpr Values kCameraSpread{0.01, 0.01, 1, 0.5, 0.5, 0.5, 0.7, 0.3, 0.7};
// How much a stop of aperture changes the vignetting.
constexpr Values kTieSpread{0.003, 0.003, 0.2, 0.15, 0.15, 1, 1, 1, 1};
// Vignetting is clamped at 1 and has no slope there, so it must always fall a little. A flatter
// shoulder would make the last few levels below white stand for most of the light.
constexpr double kAny = std::numeric_limits<double>::infinity();
constexpr Values kCameraCeiling{kAny, kAny, -0.005, kAny, kAny, kAny, 3, kAny, kAny};

}  // namespace

Calibration to_calibration(const PhotoSet& set, const BlockVectors& unknowns) {
  Calibration calibration;
  for (int32_t index = 0; index < std::ssize(set.cameras); ++index) {
    Camera& camera = calibration.cameras.emplace_back(Camera{set.cameras[index].name});
    const auto values = unknowns.col(block_of_camera(set, index)).cast<float>().eval();
    const auto body = unknowns.col(block_of_camera(set, set.body_of(index))).cast<float>().eval();
    for (int c = 0; c < 3; ++c) {
      std::copy_n(values.data(), kResponse, camera.vignetting[c].begin());
      std::copy_n(body.data() + kResponse, isp::kCrfValues, camera.crf[c].begin());
    }
  }
  for (int64_t index = 0; index < std::ssize(set.photos); ++index) {
    const auto values = unknowns.col(index).cast<float>().eval();
    Image& image = calibration.images.emplace_back(
        Image{set.photos[index].name, set.photos[index].camera, values[kExposure]});
    std::copy_n(values.data(), isp::kColorValues, image.color.begin());
  }
  return calibration;
}

Priors::Priors(const PhotoSet& set)
    : photos_(std::ssize(set.photos)),
      ties_(set.ties),
      centre_(BlockVectors::Zero(kBlockSize, photos_ + std::ssize(set.cameras))),
      weight_(centre_) {
  double total_stops = 0;
  double recorded = 0;
  for (const PhotoSet::Photo& photo : set.photos) {
    total_stops += photo.stops.value_or(0);
    recorded += photo.stops ? 1 : 0;
  }
  for (int64_t photo = 0; photo < photos_; ++photo) {
    weight_.col(photo) = BlockVector(kPhotoSpread.data()).array().square().inverse();
    if (const auto stops = set.photos[photo].stops) {
      centre_(kExposure, photo) = *stops - total_stops / recorded;
      weight_(kExposure, photo) = 1 / (kExifStops * kExifStops);
    }
  }
  for (int64_t camera = 0; camera < std::ssize(set.cameras); ++camera) {
    const int64_t block = block_of_camera(set, camera);
    weight_.col(block) = BlockVector(kCameraSpread.data()).array().square().inverse();
    const auto response = plain_response(set.cameras[camera].is_linear ? 1 : 1 / kUsualGamma);
    std::ranges::copy(response, &centre_(kResponse, block));
  }
}

Priors::Term Priors::term(int value, int64_t block, double offset) const {
  const double weight = weight_(value, block);
  if (block < photos_ && value == kExposure) {
    // An editor may have changed a photo's brightness, so the pull on it levels off.
    const double root = std::sqrt(1 + weight * offset * offset / 4);
    return {4 * (root - 1), weight * offset / root, weight / root};
  }
  const double excess = block < photos_ ? 0 : std::max(0.0, offset - kCameraCeiling[value]);
  const double wall = excess > 0 ? 1e4 * weight : 0;
  return {(weight * offset * offset + wall * excess * excess) / 2, weight * offset + wall * excess,
          weight + wall};
}

BlockVector Priors::weight_of(const PhotoSet::Tie& tie) {
  BlockVector weight = (tie.distance * BlockVector(kTieSpread.data())).array().square().inverse();
  weight.tail<isp::kCrfValues>().setZero();
  return weight;
}

double Priors::cost(const BlockVectors& unknowns) const {
  double total = 0;
  for (const PhotoSet::Tie& tie : ties_) {
    const BlockVector apart =
        unknowns.col(photos_ + tie.second) - unknowns.col(photos_ + tie.first);
    total += weight_of(tie).dot(apart.cwiseAbs2()) / 2;
  }
  for (int64_t block = 0; block < unknowns.cols(); ++block) {
    for (int value = 0; value < kBlockSize; ++value) {
      total += term(value, block, unknowns(value, block) - centre_(value, block)).cost;
    }
  }
  return total;
}

void Priors::add_to(BlockSystem& system, const BlockVectors& unknowns) const {
  for (const PhotoSet::Tie& tie : ties_) {
    const auto first = static_cast<int32_t>(photos_ + tie.first);
    const int64_t second = photos_ + tie.second;
    const BlockVector weight = weight_of(tie);
    const BlockVector pull = weight.cwiseProduct(unknowns.col(second) - unknowns.col(first));
    system.right_side.col(first) += pull;
    system.right_side.col(second) -= pull;
    system.rows[first].diagonal.diagonal() += weight;
    system.rows[second].diagonal.diagonal() += weight;
    system.rows[second].left.push_back({first, (-weight).asDiagonal()});
  }
  for (int64_t block = 0; block < unknowns.cols(); ++block) {
    for (int value = 0; value < kBlockSize; ++value) {
      const double offset = unknowns(value, block) - centre_(value, block);
      const auto [cost, slope, weight] = term(value, block, offset);
      double& diagonal = system.rows[block].diagonal(value, value);
      diagonal += weight;
      system.right_side(value, block) -= slope;
      system.curvature(value, block) = weight > 0 ? diagonal : 0;
    }
  }
}

}  // namespace onepass::calibration
