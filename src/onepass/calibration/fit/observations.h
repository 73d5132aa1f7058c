// What the fit knows of a set of photos: the colours that they show at the same points of a scene.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace onepass::calibration {

// The mean of a small patch in which nothing has clipped.
struct Observation {
  int32_t photo = 0;
  std::array<float, 2> position{};  // in the coordinates that vignetting uses
  std::array<float, 3> color{};     // from 0 to 1, or any positive light for a linear camera
  // The patch's standard deviation, in the same units. Where it is large, a slight misalignment
  // changes the mean.
  float texture = 0;
};

// Each point's observations, of which no two are from one photo.
class Tracks {
 public:
  // One observation alone says nothing, and is dropped.
  void add(std::span<const Observation> track) {
    if (track.size() > 1) {
      observations_.insert(observations_.end(), track.begin(), track.end());
      starts_.push_back(std::ssize(observations_));
    }
  }

  [[nodiscard]] int64_t points() const { return std::ssize(starts_) - 1; }
  [[nodiscard]] int64_t start(int64_t point) const { return starts_[point]; }
  [[nodiscard]] std::span<const Observation> observations() const { return observations_; }
  [[nodiscard]] std::span<const Observation> operator[](int64_t point) const {
    return observations().subspan(starts_[point], starts_[point + 1] - starts_[point]);
  }

 private:
  std::vector<Observation> observations_;
  std::vector<int64_t> starts_{0};
};

struct PhotoSet {
  struct Camera {
    std::string name;
    bool is_linear = false;  // its files hold light itself, as floats
    bool has_vignetting = true;
    // The first camera of its body, if that is another. They share one response.
    std::optional<int32_t> same_body = std::nullopt;
    // The same lens at its narrowest aperture, if that is another camera.
    std::optional<int32_t> stopped_down = std::nullopt;
  };
  // Two settings of one lens, whose vignetting differs by about as much as `distance` stops make.
  struct Tie {
    int32_t first, second;  // cameras; first < second
    float distance;
  };
  struct Photo {
    std::string name;
    int32_t camera = 0;
    std::optional<float> stops;  // the exposure that EXIF records
  };

  std::vector<Camera> cameras;
  std::vector<Tie> ties;
  std::vector<Photo> photos;
  Tracks fitted, held_out;
  bool is_one_scene = false;  // so that even a photo that overlaps none belongs with the others

  // The camera that holds this one's response.
  [[nodiscard]] int32_t body_of(int32_t camera) const {
    return cameras[camera].same_body.value_or(camera);
  }
  [[nodiscard]] int32_t camera_of(const Observation& seen) const {
    return photos[seen.photo].camera;
  }
  [[nodiscard]] bool is_linear(const Observation& seen) const {
    return cameras[camera_of(seen)].is_linear;
  }
};

}  // namespace onepass::calibration
