#include "tool/tracks/tripod.h"

#include <algorithm>
#include <cmath>

namespace onepass::tool {

// Whether brightness rises and falls together from each place to the next, as it does whatever the
// exposures. A gradient or the vignetting that two scenes share says nothing, so the change is
// measured against the one before.
bool show_the_same(const Grid& a, const Grid& b) {
  constexpr int kFewest = 20;
  constexpr double kLeastCorrelation = 0.7;
  // Or the letters of a date stamp would outweigh the scene.
  static constexpr float kSharpest = 0.2F;
  const auto bend = [](const Grid& grid, size_t place) -> std::optional<double> {
    const auto& left = grid[place - 1];
    const auto& middle = grid[place];
    const auto& right = grid[place + 1];
    if (!left || !middle || !right) {
      return std::nullopt;
    }
    return std::clamp(
        std::log(left->color[1] / middle->color[1] * right->color[1] / middle->color[1]),
        -kSharpest, kSharpest);
  };
  int count = 0;
  cv::Matx22d products;
  for (size_t place = 1; place + 1 < std::min(a.size(), b.size()); ++place) {
    const auto in_a = bend(a, place);
    const auto in_b = bend(b, place);
    if (in_a && in_b) {
      const cv::Matx21d both(*in_a, *in_b);
      products += both * both.t();
      ++count;
    }
  }
  return count >= kFewest &&
         products(0, 1) > kLeastCorrelation * std::sqrt(products(0, 0) * products(1, 1));
}

Grid sample_grid(const ScenePatches& patches, int64_t photos) {
  constexpr float kPlacesOfASet = 200'000;
  const float places = std::clamp(kPlacesOfASet / static_cast<float>(photos), 600.0F, 4000.0F);
  const cv::Size2f size = patches.size();
  const float spacing = std::max(std::sqrt(size.area() / places), 2.0F);
  const float radius = std::min(patches.usual_radius(), spacing / 2);
  Grid grid;
  grid.reserve(cvCeil(size.area() / (spacing * spacing)));
  for (int row = 0; row < cvFloor(size.height / spacing); ++row) {
    for (int column = 0; column < cvFloor(size.width / spacing); ++column) {
      const cv::Point2f corner = cv::Point(column, row);
      grid.push_back(patches.at(spacing * (corner + cv::Point2f(0.5F, 0.5F)), radius));
    }
  }
  return grid;
}

void add_tracks_of_grids(const std::vector<const Grid*>& grids,
                         std::vector<calibration::FoundTrack>& tracks) {
  for (size_t place = 0; place < grids[0]->size(); ++place) {
    calibration::FoundTrack track{tracks.size(), {}};
    for (const Grid* grid : grids) {
      if (const auto& seen = (*grid)[place]) {
        track.observations.push_back(*seen);
      }
    }
    tracks.push_back(std::move(track));
  }
}

}  // namespace onepass::tool
