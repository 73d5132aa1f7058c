#include "tool/tracks/tracks.h"

#include <algorithm>
#include <unordered_map>

#include "tool/error.h"
#include "tool/name_index.h"
#include "tool/names.h"
#include "tool/tracks/colmap_model.h"
#include "tool/tracks/overlaps.h"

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

// A model may be of upright copies of photos that are stored on their side. `orientation` is
// EXIF's, from 5 to 8.
void turn_as_stored(ColmapImage& image, int orientation) {
  const cv::Size2f upright = image.size;
  for (auto& [place, id] : image.points) {
    place = {orientation >= 7 ? upright.height - place.y : place.y,
             orientation == 6 || orientation == 7 ? upright.width - place.x : place.x};
  }
  std::swap(image.size.width, image.size.height);
}

// A converter may have turned a picture over, which its shape does not show. And a camera's JPEG is
// cropped from its raw picture.
bool may_be_laid_out_otherwise(const Input& input, const ColmapImage& image) {
  const Description& photo = input.description;
  const bool keeps_shape_when_upright =
      photo.orientation < 5 || photo.size.width == photo.size.height;
  return format_of_name(image.name) != format_of_name(input.relative) &&
         (!has_same_shape(photo.size, image.size) ||
          (photo.orientation > 1 && keeps_shape_when_upright));
}

// For each input, its image in the model, or null.
std::vector<const ColmapImage*> images_of(const std::vector<Input>& inputs,
                                          std::vector<ColmapImage>& model, Report& report) {
  std::vector<const ColmapImage*> images(inputs.size());
  const NameIndex index(inputs);
  std::vector<std::string> missing;
  std::vector<std::string> converted;
  for (ColmapImage& image : model) {
    const auto place = index.find(image.name);
    if (!place) {
      missing.push_back(image.name);
      continue;
    }
    const Input& input = inputs[*place];
    if (input.is_skipped || (images[*place] != nullptr && input.name != image.name)) {
      continue;
    }
    const Description& photo = input.description;
    if (photo.orientation >= 5 && !has_same_shape(photo.size, image.size) &&
        has_same_shape(photo.size, {image.size.height, image.size.width})) {
      turn_as_stored(image, photo.orientation);
    }
    if (may_be_laid_out_otherwise(input, image)) {
      converted.push_back(input.name);
    } else if (has_same_shape(photo.size, image.size)) {
      images[*place] = &image;
    } else {
      report.warn(input.name + " is " + to_text(input.description.size) + ", but " +
                  to_text(image.size) + " in the COLMAP model, so its points are not used");
    }
  }
  if (!converted.empty()) {
    report.warn(
        "the COLMAP model has copies in another format, which may be turned or cropped, so "
        "these are matched by their features: " +
        listed(converted));
  } else if (std::ranges::count(images, nullptr) == std::ssize(images)) {
    stop("no photo fits the COLMAP model, which has names such as ", model[0].name, " (",
         to_text(model[0].size), "); the folder has names such as ", inputs[0].name);
  }
  if (!missing.empty()) {
    report.warn("the COLMAP model names photos that are missing: " + listed(missing));
  }
  return images;
}

using Sightings = std::vector<std::pair<uint64_t, calibration::Observation>>;

Sightings sightings_in(const ScenePatches& patches, const ColmapImage& image) {
  const cv::Size2f size = patches.size();
  const float across = size.width / static_cast<float>(image.size.width);
  const float down = size.height / static_cast<float>(image.size.height);
  Sightings sightings;
  for (const auto& [place, point] : image.points) {
    if (const auto seen = patches.at({place.x * across, place.y * down}, patches.usual_radius())) {
      sightings.emplace_back(point, *seen);
    }
  }
  return sightings;
}

std::vector<calibration::FoundTrack> tracks_of(std::vector<Sightings> sightings) {
  std::vector<calibration::FoundTrack> tracks;
  std::unordered_map<uint64_t, size_t> places;
  for (Sightings& some : sightings) {
    for (const auto& [point, seen] : std::exchange(some, {})) {
      const auto [place, is_new] = places.emplace(point, tracks.size());
      if (is_new) {
        tracks.push_back({point, {}});
      }
      tracks[place->second].observations.push_back(seen);
    }
  }
  return tracks;
}

void require_one_size(const std::vector<Input>& inputs) {
  const Input& first = *std::ranges::find(inputs, false, &Input::is_skipped);
  for (const Input& input : inputs) {
    if (!input.is_skipped && input.description.size != first.description.size) {
      stop("--tripod needs photos of one size, but ", input.name, " is ",
           to_text(input.description.size), " and the first is not");
    }
  }
}

// Reads each photo once, for the visitor and for `sample`.
void sample_photos(std::vector<Input>& inputs, const Visitor& visitor, Correspondences& found,
                   Report& report,
                   const std::function<void(int32_t, const Photo&, const ScenePatches&)>& sample) {
  found.photos.resize(inputs.size());
  for_each_photo(inputs, "Sampling photos", report, [&](int32_t index) {
    const Photo photo = read_photo(inputs[index]);
    visitor(index, photo);
    found.photos[index].wraps_around = wraps_around(photo);
    sample(index, photo, ScenePatches(photo, index));
  });
}

View view_of(const Photo& photo, const ScenePatches& patches, int64_t photos) {
  return {patches.size(), find_features(photo, patches, photos), sample_grid(patches, photos)};
}

void add_tracks(std::vector<View> views, const Overlaps& overlaps,
                std::vector<calibration::FoundTrack>& tracks) {
  for (View& view : views) {
    view.features.descriptors = std::vector<Descriptor>();  // makes room for the tracks
  }
  add_tracks_of_matches(views, overlaps.moved, tracks);
  for (const std::vector<int32_t>& stand : overlaps.stands) {
    std::vector<const Grid*> grids(stand.size());
    std::ranges::transform(stand, grids.begin(), [&](int32_t photo) { return &views[photo].grid; });
    add_tracks_of_grids(grids, tracks);
  }
}

}  // namespace

Correspondences tracks_of_model(std::vector<Input>& inputs, const std::filesystem::path& model,
                                const Visitor& visitor, Report& report) {
  constexpr size_t kFewestPoints = 12;
  std::vector<ColmapImage> all_images = read_colmap_model(model);
  const std::vector<const ColmapImage*> images = images_of(inputs, all_images, report);
  std::vector<int32_t> known;
  for (int32_t index = 0; index < std::ssize(inputs); ++index) {
    if (images[index] != nullptr && images[index]->points.size() >= kFewestPoints) {
      known.push_back(index);
    }
  }
  const bool lacks_some = std::ssize(known) < std::ranges::count(inputs, false, &Input::is_skipped);

  const bool uses_model = std::ranges::count(images, nullptr) < std::ssize(images);
  Correspondences found{uses_model ? "colmap" : "features", {}, {}};
  std::vector<Sightings> sightings(inputs.size());
  std::vector<View> views(inputs.size());
  sample_photos(inputs, visitor, found, report,
                [&](int32_t index, const Photo& photo, const ScenePatches& patches) {
                  if (lacks_some) {
                    views[index] = view_of(photo, patches, std::ssize(inputs));
                  }
                  if (images[index] != nullptr) {
                    sightings[index] = sightings_in(patches, *images[index]);
                    found.photos[index].colmap_camera = images[index]->camera;
                    found.photos[index].wraps_around |= images[index]->is_equirectangular;
                  }
                });
  found.tracks = tracks_of(std::move(sightings));
  if (lacks_some) {
    const Overlaps overlaps = find_overlaps(views, known, report);
    add_tracks(std::move(views), overlaps, found.tracks);
  }
  return found;
}

Correspondences tracks_of_photos(std::vector<Input>& inputs, const Visitor& visitor,
                                 Report& report) {
  Correspondences found;
  std::vector<View> views(inputs.size());
  sample_photos(inputs, visitor, found, report,
                [&](int32_t index, const Photo& photo, const ScenePatches& patches) {
                  views[index] = view_of(photo, patches, std::ssize(inputs));
                });
  const Overlaps overlaps = find_overlaps(views, {}, report);
  found.source = overlaps.moved.empty() && !overlaps.stands.empty() ? "tripod" : "features";
  add_tracks(std::move(views), overlaps, found.tracks);
  return found;
}

Correspondences tracks_of_tripod(std::vector<Input>& inputs, const Visitor& visitor,
                                 Report& report) {
  require_one_size(inputs);
  Correspondences found{"tripod", {}, {}};
  std::vector<Grid> grids(inputs.size());
  sample_photos(inputs, visitor, found, report,
                [&](int32_t index, const Photo& /*photo*/, const ScenePatches& patches) {
                  grids[index] = sample_grid(patches, std::ssize(inputs));
                });
  std::vector<const Grid*> read;
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (!inputs[index].is_skipped) {
      read.push_back(&grids[index]);
    }
  }
  add_tracks_of_grids(read, found.tracks);
  return found;
}

}  // namespace onepass::tool
