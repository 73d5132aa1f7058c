// Observations of a known camera, for the fit to find it in.
#pragma once

#include <atomic>
#include <numeric>

#include "../../helpers/cpu_kernels.h"
#include "onepass/calibration/fit/fit.h"
#include "onepass/calibration/look.h"

namespace onepass::calibration {

class OneThread final : public ThreadPool {
  void run(int64_t count, int64_t /*grain*/, const Range& range) override { range(0, count); }
};

// Each takes the next part when it is free, as the tool's threads do: the system's rows differ in
// length.
class TwoWorkers final : public ThreadPool {
  void run(int64_t count, int64_t grain, const Range& range) override {
    std::atomic<int64_t> next = 0;
    const auto work = [&] {
      for (int64_t first = next.fetch_add(grain); first < count; first = next.fetch_add(grain)) {
        range(first, std::min(first + grain, count));
      }
    };
    const std::jthread other(work);
    work();
  }
};

struct Recipe {
  int photos = 12;
  int points = 1500;
  int track_length = 4;
  int neighbours = 12;  // among which a point's photos are drawn
  float stops = 1;      // each way
  float noise = 0.002F;
  float outliers = 0;
  bool has_exif = true;
  bool moves = true;
  // Of a lens whose settings take turns; each has this share of the first one's vignetting less.
  int settings = 1;
  float weakening = 0;
};

// Observations that the camera kernel makes from a known calibration.
class World {
 public:
  explicit World(const Recipe& recipe) : recipe_(recipe), random_(recipe.photos) {
    for (int setting = 0; setting < recipe.settings; ++setting) {
      const float strength = 1 - recipe.weakening * static_cast<float>(setting);
      Camera& camera = truth.cameras.emplace_back();
      camera.vignetting.fill({0.01F, -0.01F, -1.2F * strength, 0.5F * strength, 0});
      camera.crf.fill({0.6F, 0.5F, -1.0F, -0.3F});
      set.cameras.emplace_back().same_body = setting > 0 ? std::optional(0) : std::nullopt;
    }
    for (int photo = 0; photo < recipe.photos; ++photo) {
      Image& image = truth.images.emplace_back();
      image.camera = photo % recipe.settings;
      image.exposure = recipe.stops * uniform(-1, 1);
      image.color[6] = uniform(-2, 2);
      image.color[7] = uniform(-2, 2);
      set.photos.push_back({"", photo % recipe.settings,
                            recipe.has_exif ? std::optional(image.exposure + 7) : std::nullopt});
    }
    for (int point = 0; point < recipe.points; ++point) {
      set.fitted.add(track());
    }
    for (int point = 0; point < 500; ++point) {
      set.held_out.add(track());
    }
  }

  [[nodiscard]] double exposure_error(const Calibration& found) const {
    double largest = 0;
    for (size_t photo = 0; photo < truth.images.size(); ++photo) {
      const double error = found.images[photo].exposure - found.images[0].exposure -
                           (truth.images[photo].exposure - truth.images[0].exposure);
      largest = std::max(largest, std::abs(error));
    }
    return largest;
  }

  Calibration truth;
  PhotoSet set;

 private:
  float uniform(float low, float high) {
    return std::uniform_real_distribution<float>(low, high)(random_);
  }

  Observation observe(int32_t photo, std::array<float, 3> light, std::array<float, 2> pixel) {
    const Look look = look_of(truth, truth.images[photo]);
    const isp::RowChoice only_row{.rows = 1, .shared = 0};
    Observation seen{photo, {(pixel[0] - 150) / 300, (pixel[1] - 100) / 300}, {}, 0};
    OneThread threads;
    PoisonedScratch scratch;
    isp::apply_forward(CpuContext{threads, scratch},
                       {{{light.data()}, {1, 1, 1, 3}, {0, 0, 0, 1}},
                        {{pixel.data()}, {1, 1, 1, 2}, {0, 0, 0, 1}},
                        300,
                        200,
                        look.tables(),
                        only_row,
                        only_row},
                       seen.color.data());
    const bool is_outlier = uniform(0, 1) < recipe_.outliers;
    for (float& value : seen.color) {
      value = is_outlier ? uniform(0.05F, 0.95F) : value + recipe_.noise * uniform(-1.7F, 1.7F);
    }
    return seen;
  }

  std::vector<Observation> track() {
    const float grey = std::exp2(uniform(-6, -1.5F));
    const std::array light{grey * uniform(0.6F, 1.3F), grey, grey * uniform(0.6F, 1.3F)};
    std::vector<int32_t> photos(recipe_.neighbours);
    std::iota(photos.begin(), photos.end(), random_() % recipe_.photos);
    std::ranges::shuffle(photos, random_);
    std::array pixel{uniform(0, 300), uniform(0, 200)};
    std::vector<Observation> observations;
    for (const int32_t photo : std::span(photos).first(recipe_.track_length)) {
      pixel = recipe_.moves ? std::array{uniform(0, 300), uniform(0, 200)} : pixel;
      observations.push_back(observe(photo % recipe_.photos, light, pixel));
    }
    return observations;
  }

  Recipe recipe_;
  std::mt19937 random_;
};

inline Fit solved(const World& world) {
  TwoWorkers threads;
  return fit(world.set, threads);
}

inline double disagreement_after(const World& world, const Calibration& calibration) {
  return disagreements(world.set, calibration).whole.value_or(Disagreement{NAN, NAN}).after;
}

inline double corner_share(const Calibration& calibration, int camera = 0) {
  const auto& lens = calibration.cameras[camera].vignetting[1];
  const double radius2 =
      std::hypot(0.5 - lens[0], 0.33 - lens[1]) * std::hypot(0.5 - lens[0], 0.33 - lens[1]);
  return 1 + radius2 * (lens[2] + radius2 * (lens[3] + radius2 * lens[4]));
}

}  // namespace onepass::calibration
