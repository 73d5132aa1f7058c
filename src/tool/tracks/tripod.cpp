#include "tool/tracks/tripod.h"

#include <algorithm>
#include <cmath>

namespace onepass::tool {
namespace {

constexpr float kPlaces = 4000;

// Whether brightness rises and falls together from each place to the next, as it does whatever the
// exposures. A gradient or the vignetting that two scenes share says nothing, so the change is
// measured against the one before.
bool show_the_same(const Grid& a, const Grid& b) {
  constexpr int kFewest = 20;
  constexpr double kLeastCorrelation = 0.7;
  const auto bend = [](const Grid& grid, size_t place) -> std::optional<double> {
    const auto& left = grid[place - 1];
    const auto& middle = grid[place];
    const auto& right = grid[place + 1];
    if (!left || !middle || !right) {
      return std::nullopt;
    }
    return std::log(left->color[1] / middle->color[1] * right->color[1] / middle->color[1]);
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

}  // namespace

Grid sample_grid(const Patches& patches) {
  const cv::Size2f size = patches.size();
  const float spacing = std::max(std::sqrt(size.area() / kPlaces), 2.0F);
  const float radius = std::min(patches.usual_radius(), spacing / 2);
  Grid grid;
  for (int row = 0; row < cvFloor(size.height / spacing); ++row) {
    for (int column = 0; column < cvFloor(size.width / spacing); ++column) {
      const cv::Point2f corner = cv::Point(column, row);
      grid.push_back(patches.at(spacing * (corner + cv::Point2f(0.5F, 0.5F)), radius));
    }
  }
  return grid;
}

void drop_unrelated(std::vector<Grid>& grids) {
  // Grows a group from each photo in turn, and keeps the largest.
  std::vector<bool> is_placed(grids.size());
  std::vector<size_t> largest;
  for (size_t seed = 0; seed < grids.size(); ++seed) {
    if (is_placed[seed]) {
      continue;
    }
    is_placed[seed] = true;
    std::vector<size_t> group{seed};
    for (size_t member = 0; member < group.size(); ++member) {
      for (size_t other = seed + 1; other < grids.size(); ++other) {
        if (!is_placed[other] && show_the_same(grids[group[member]], grids[other])) {
          is_placed[other] = true;
          group.push_back(other);
        }
      }
    }
    if (group.size() > largest.size()) {
      largest = std::move(group);
    }
  }
  std::vector<Grid> kept(grids.size());
  for (const size_t member : largest) {
    kept[member] = std::move(grids[member]);
  }
  grids = std::move(kept);
}

std::vector<calibration::FoundTrack> tracks_of_grids(const std::vector<Grid>& grids) {
  std::vector<calibration::FoundTrack> tracks;
  for (const Grid& grid : grids) {
    for (size_t place = 0; place < grid.size(); ++place) {
      if (place == tracks.size()) {
        tracks.push_back({place, {}});
      }
      if (const auto& seen = grid[place]) {
        tracks[place].observations.push_back(*seen);
      }
    }
  }
  return tracks;
}

}  // namespace onepass::tool
