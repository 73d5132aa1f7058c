#include "tool/tracks/features.h"

#include <algorithm>
#include <cmath>

#include "tool/tracks/gradients.h"

namespace onepass::tool {
namespace {

constexpr double kSearchedPixels = 350'000;
constexpr double kLargestEnlargement = 1.5;
constexpr int64_t kMostFeatures = 1000;
constexpr int64_t kFewestFeatures = 500;
constexpr int64_t kFeaturesOfASet = 4'000'000;
// Of the disc that gives a feature's colour. It is in units of the feature's scale, so that it
// covers the same ground from near and far.
constexpr float kRadius = 3;

// Takes turns among the parts of the frame: vignetting shows at the rim, where contrast is lowest.
std::vector<Blob> spread_out(std::vector<Blob> blobs, cv::Size size, size_t count) {
  constexpr int kCellsAlong = 8;
  std::ranges::sort(blobs, {}, [](const Blob& blob) {
    return std::tuple(-blob.contrast, blob.place.x, blob.place.y, blob.scale);
  });
  cv::Matx<int, kCellsAlong, kCellsAlong> taken;
  std::vector<std::pair<int, size_t>> turns;
  turns.reserve(blobs.size());
  for (const Blob& blob : blobs) {
    turns.emplace_back(taken(cvFloor(blob.place.y) * kCellsAlong / size.height,
                             cvFloor(blob.place.x) * kCellsAlong / size.width)++,
                       turns.size());
  }
  std::ranges::sort(turns);
  std::vector<Blob> kept(std::min(count, blobs.size()));
  for (size_t place = 0; place < kept.size(); ++place) {
    kept[place] = blobs[turns[place].second];
  }
  return kept;
}

}  // namespace

Features find_features(const Photo& photo, const ScenePatches& patches, int64_t photos) {
  const cv::Size2d full = patches.size();
  const double zoom = std::min(std::sqrt(kSearchedPixels / full.area()), kLargestEnlargement);
  Features features{{cvCeil(full.width * zoom), cvCeil(full.height * zoom)}, {}, {}};
  const auto centre_of = [&](const Blob& blob) -> cv::Point2f {
    return cv::Point2d((blob.place.x + 0.5) * full.width / features.size.width,
                       (blob.place.y + 0.5) * full.height / features.size.height);
  };
  const auto radius_of = [&](const Blob& blob) {
    return kRadius * blob.scale / static_cast<float>(zoom);
  };

  thread_local ScaleSpace space;
  std::vector<Blob> blobs = space.find_blobs(grey_picture(photo, features.size));
  std::erase_if(blobs, [&](const Blob& blob) {
    return !patches.shows_scene(centre_of(blob), radius_of(blob));
  });
  blobs = spread_out(std::move(blobs), features.size,
                     std::clamp(kFeaturesOfASet / photos, kFewestFeatures, kMostFeatures));
  features.points.reserve(blobs.size());
  features.descriptors.reserve(blobs.size());
  for (const Blob& blob : blobs) {
    const cv::Point2f axis = axis_of(space, blob);
    features.points.push_back({blob.place, axis, patches.at(centre_of(blob), radius_of(blob))});
    features.descriptors.push_back(descriptor_of(space, blob, axis));
  }
  return features;
}

}  // namespace onepass::tool
