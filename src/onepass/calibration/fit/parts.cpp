#include "onepass/calibration/fit/parts.h"

#include "onepass/calibration/fit/groups.h"

namespace onepass::calibration {

std::vector<Part> independent_parts(const PhotoSet& set) {
  Groups linked(std::ssize(set.cameras));
  for (int64_t point = 0; point < set.fitted.points(); ++point) {
    for (const Observation& seen : set.fitted[point]) {
      linked.join(set.camera_of(seen), set.camera_of(set.fitted[point][0]));
    }
  }
  for (int32_t camera = 0; camera < std::ssize(set.cameras); ++camera) {
    linked.join(camera, set.body_of(camera));
  }
  const std::vector<int64_t> part_of_camera = linked.numbers();

  std::vector<Part> parts;
  std::vector<int32_t> camera_places;
  for (int32_t camera = 0; camera < std::ssize(set.cameras); ++camera) {
    Part& part = part_of_camera[camera] < std::ssize(parts) ? parts[part_of_camera[camera]]
                                                            : parts.emplace_back();
    camera_places.push_back(static_cast<int32_t>(part.cameras.size()));
    part.cameras.push_back(camera);
    part.set.cameras.push_back(set.cameras[camera]);
  }
  for (Part& part : parts) {
    part.set.is_one_scene = set.is_one_scene;
    for (PhotoSet::Camera& camera : part.set.cameras) {
      for (std::optional<int32_t>* other : {&camera.same_body, &camera.stopped_down}) {
        *other = *other ? std::optional(camera_places[**other]) : std::nullopt;
      }
    }
  }
  for (const auto& [first, second, distance] : set.ties) {
    parts[part_of_camera[first]].set.ties.push_back(
        {camera_places[first], camera_places[second], distance});
  }
  std::vector<int32_t> photo_places;
  for (int32_t photo = 0; photo < std::ssize(set.photos); ++photo) {
    const int32_t camera = set.photos[photo].camera;
    Part& part = parts[part_of_camera[camera]];
    photo_places.push_back(static_cast<int32_t>(part.photos.size()));
    part.photos.push_back(photo);
    part.set.photos.emplace_back(set.photos[photo]).camera = camera_places[camera];
  }
  std::vector<Observation> track;
  for (int64_t point = 0; point < set.fitted.points(); ++point) {
    track.assign(set.fitted[point].begin(), set.fitted[point].end());
    Part& part = parts[part_of_camera[set.camera_of(track[0])]];
    for (Observation& seen : track) {
      seen.photo = photo_places[seen.photo];
    }
    part.set.fitted.add(track);
  }
  return parts;
}

}  // namespace onepass::calibration
