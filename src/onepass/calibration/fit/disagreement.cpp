#include <Eigen/Core>
#include <cmath>

#include "onepass/calibration/fit/fit.h"
#include "onepass/calibration/look.h"
#include "onepass/isp/recast_math.h"

namespace onepass::calibration {
namespace {

template <typename ColorOf>
double spread(const PhotoSet& set, const ColorOf& color_of) {
  const Tracks& tracks = set.held_out;
  Eigen::Array3Xd means(3, tracks.points());
  double within = 0;
  for (int64_t point = 0; point < tracks.points(); ++point) {
    Eigen::Array3Xd colors(3, tracks[point].size());
    for (int64_t index = 0; index < colors.cols(); ++index) {
      const Observation& seen = tracks[point][index];
      const isp::Rgb<float> color = color_of(seen);
      const Eigen::Array3d light = Eigen::Array3d(color[0], color[1], color[2]).max(0);
      colors.col(index) =
          set.is_linear(seen) ? light.pow(1 / double{kUsualGamma}).eval() : light.min(1).eval();
    }
    means.col(point) = colors.rowwise().mean();
    within += (colors.colwise() - means.col(point)).square().sum();
  }
  const double between = (means.colwise() - means.rowwise().mean()).square().mean();
  return std::sqrt(within / (3 * static_cast<double>(tracks.observations().size())) / between);
}

}  // namespace

std::optional<Disagreement> disagreement(const PhotoSet& set, const Calibration& calibration) {
  if (set.held_out.points() < 2) {
    return std::nullopt;
  }
  const auto averages = average_looks(calibration);
  std::vector<isp::RecastConstants> corrections;
  for (const Image& image : calibration.images) {
    const Look own = look_of(calibration, image);
    corrections.emplace_back(own.tables(), shared_look(own, averages.at(image.group)).tables(),
                             !set.cameras[image.camera].is_linear);
  }
  const Disagreement result{spread(set, [](const Observation& seen) { return seen.color; }),
                            spread(set, [&](const Observation& seen) {
                              return isp::recast_pixel(corrections[seen.photo], seen.color,
                                                       seen.position);
                            })};
  return std::isfinite(result.before + result.after) ? std::optional(result) : std::nullopt;
}

}  // namespace onepass::calibration
