#include "tool/tracks/tracks.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "tool/error.h"
#include "tool/name_index.h"
#include "tool/names.h"
#include "tool/tracks/colmap_model.h"
#include "tool/tracks/features.h"
#include "tool/tracks/patches.h"
#include "tool/tracks/tripod.h"

namespace onepass::tool {
namespace {

std::string to_text(cv::Size size) {
  return std::to_string(size.width) + "x" + std::to_string(size.height);
}

// To within the rounding of a resize.
bool has_same_shape(cv::Size a, cv::Size b) {
  const int64_t skew = int64_t{a.width} * b.height - int64_t{b.width} * a.height;
  return std::abs(skew) <= std::max(int64_t{a.width} + a.height, int64_t{b.width} + b.height);
}

// For each input, its image in the model, or null.
std::vector<const ColmapImage*> images_of(const std::vector<Input>& inputs,
                                          const std::vector<ColmapImage>& model, Report& report) {
  std::vector<const ColmapImage*> images(inputs.size());
  const NameIndex index(inputs);
  std::vector<std::string> missing;
  for (const ColmapImage& image : model) {
    const auto place = index.find(image.name);
    if (!place) {
      missing.push_back(image.name);
      continue;
    }
    const Input& input = inputs[*place];
    if (input.is_skipped || (images[*place] != nullptr && input.name != image.name)) {
      continue;
    }
    if (has_same_shape(input.description.size, image.size)) {
      images[*place] = &image;
    } else {
      report.warn(input.name + " is " + to_text(input.description.size) + ", but " +
                  to_text(image.size) + " in the COLMAP model, so its points are not used");
    }
  }
  if (std::ranges::count(images, nullptr) == std::ssize(images)) {
    stop("no photo fits the COLMAP model, which has names such as ", model[0].name, " (",
         to_text(model[0].size), "); the folder has names such as ", inputs[0].name);
  }
  if (!missing.empty()) {
    report.warn("the COLMAP model names photos that are missing: " + listed(missing));
  }
  return images;
}

using Sightings = std::vector<std::pair<uint64_t, calibration::Observation>>;

Sightings sightings_in(const Photo& photo, int32_t index, const ColmapImage& image) {
  const Patches patches(photo, index);
  const float across = static_cast<float>(photo.pixels.cols) / static_cast<float>(image.size.width);
  const float down = static_cast<float>(photo.pixels.rows) / static_cast<float>(image.size.height);
  Sightings sightings;
  for (const auto& [place, point] : image.points) {
    if (const auto seen = patches.at({place.x * across, place.y * down}, patches.usual_radius())) {
      sightings.emplace_back(point, *seen);
    }
  }
  return sightings;
}

// The first photo of another size than the first of all, or null.
const Input* odd_one_out(const std::vector<Input>& inputs) {
  const Input& first = *std::ranges::find(inputs, false, &Input::is_skipped);
  const auto odd = std::ranges::find_if(inputs, [&](const Input& input) {
    return !input.is_skipped && input.description.size != first.description.size;
  });
  return odd == inputs.end() ? nullptr : &*odd;
}

}  // namespace

Correspondences tracks_of_model(std::vector<Input>& inputs, const std::filesystem::path& model,
                                const Visitor& visitor, Report& report) {
  const std::vector<ColmapImage> all_images = read_colmap_model(model);
  const std::vector<const ColmapImage*> images = images_of(inputs, all_images, report);
  std::vector<Sightings> sightings(inputs.size());
  for_each_photo(inputs, "Sampling photos", report, [&](int32_t index) {
    const Photo photo = read_photo(inputs[index]);  // shows any damage, in the model or not
    visitor(index, photo);
    if (images[index] != nullptr) {
      sightings[index] = sightings_in(photo, index, *images[index]);
    }
  });

  Correspondences found{"colmap", {}, {}};
  std::unordered_map<uint64_t, size_t> places;
  std::set<uint32_t> cameras;
  for (int32_t index = 0; index < std::ssize(inputs); ++index) {
    for (const auto& [point, seen] : std::exchange(sightings[index], {})) {
      const auto [place, is_new] = places.emplace(point, found.tracks.size());
      if (is_new) {
        found.tracks.push_back({point, {}});
      }
      found.tracks[place->second].observations.push_back(seen);
    }
    if (images[index] != nullptr && !inputs[index].is_skipped) {
      found.colmap_cameras[index] = images[index]->camera;
      cameras.insert(images[index]->camera);
    }
  }
  // A camera for every photo is a setting of COLMAP's, and says nothing about the lenses.
  if (cameras.size() == found.colmap_cameras.size()) {
    found.colmap_cameras.clear();
  }
  return found;
}

Correspondences tracks_of_photos(std::vector<Input>& inputs, bool is_tripod, const Visitor& visitor,
                                 Report& report) {
  const Input* odd = odd_one_out(inputs);
  if (is_tripod && odd != nullptr) {
    stop("--tripod needs photos of one size, but ", odd->name, " is ",
         to_text(odd->description.size), " and the first is not");
  }
  std::vector<Grid> grids(inputs.size());
  std::vector<Features> features(inputs.size());
  for_each_photo(inputs, "Sampling photos", report, [&](int32_t index) {
    const Photo photo = read_photo(inputs[index]);
    visitor(index, photo);
    const Patches patches(photo, index);
    if (!is_tripod) {
      features[index] = find_features(photo, patches);
    }
    if (odd == nullptr) {
      grids[index] = sample_grid(patches);
    }
  });
  if (!is_tripod) {
    const std::vector<PairMatches> pairs = match_features(features, report);
    if (odd != nullptr || std::ranges::any_of(pairs, &PairMatches::has_moved)) {
      return {"features", tracks_of_matches(features, pairs), {}};
    }
    drop_unrelated(grids);
  }
  return {"tripod", tracks_of_grids(grids), {}};
}

}  // namespace onepass::tool
