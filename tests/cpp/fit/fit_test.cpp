#include "onepass/calibration/fit/fit.h"

#include <sys/resource.h>

#include <atomic>
#include <chrono>
#include <numeric>

#include "../cpu_kernels.h"
#include "onepass/calibration/fit/split.h"
#include "onepass/calibration/look.h"

namespace onepass::calibration {
namespace {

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
};

// Observations that the camera kernel makes from a known calibration.
class World {
 public:
  explicit World(const Recipe& recipe) : recipe_(recipe), random_(recipe.photos) {
    Camera& camera = truth.cameras.emplace_back();
    camera.vignetting.fill({0.01F, -0.01F, -1.2F, 0.5F, 0});
    camera.crf.fill({0.6F, 0.5F, -1.0F, -0.3F});
    set.cameras.emplace_back();
    for (int photo = 0; photo < recipe.photos; ++photo) {
      Image& image = truth.images.emplace_back();
      image.exposure = recipe.stops * uniform(-1, 1);
      image.color[6] = uniform(-2, 2);
      image.color[7] = uniform(-2, 2);
      set.photos.push_back(
          {"", 0, recipe.has_exif ? std::optional(image.exposure + 7) : std::nullopt});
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

Fit solved(const World& world) {
  TwoWorkers threads;
  return fit(world.set, threads);
}

double disagreement_after(const World& world, const Calibration& calibration) {
  return disagreements(world.set, calibration).whole.value_or(Disagreement{NAN, NAN}).after;
}

double corner_share(const Calibration& calibration) {
  const auto& lens = calibration.cameras[0].vignetting[1];
  const double radius2 =
      std::hypot(0.5 - lens[0], 0.33 - lens[1]) * std::hypot(0.5 - lens[0], 0.33 - lens[1]);
  return 1 + radius2 * (lens[2] + radius2 * (lens[3] + radius2 * lens[4]));
}

TEST(Fit, RecoversAKnownCamera) {
  const World world({});
  const auto [calibration, gaps, iterations] = solved(world);
  EXPECT_LT(world.exposure_error(calibration), 0.01);
  EXPECT_NEAR(corner_share(calibration), corner_share(world.truth), 0.01);
  EXPECT_LT(disagreement_after(world, calibration), 1.05 * disagreement_after(world, world.truth));
  EXPECT_TRUE(gaps.lone_photos.empty() && gaps.cameras_without_response.empty() &&
              gaps.cameras_without_vignetting.empty() && !gaps.is_power_assumed);
  EXPECT_EQ(gaps.groups, 1);
}

TEST(Fit, IsNotLedAstrayByAFifthOfWrongMatches) {
  const World world({.outliers = 0.2F});
  const Calibration calibration = solved(world).calibration;
  EXPECT_LT(world.exposure_error(calibration), 0.02);
  EXPECT_NEAR(corner_share(calibration), corner_share(world.truth), 0.02);
}

TEST(Fit, BelievesThePhotosOverOneWrongExposureTag) {
  World world({.photos = 30, .points = 4000, .neighbours = 30});
  world.set.photos[3].stops = world.truth.images[3].exposure + 8;
  EXPECT_LT(world.exposure_error(solved(world).calibration), 0.05);
}

TEST(Fit, MakesPhotosAgreeWithoutExifAndSaysWhatItAssumed) {
  const World world({.has_exif = false});
  const Fit found = solved(world);
  EXPECT_TRUE(found.gaps.is_power_assumed);
  EXPECT_LT(disagreement_after(world, found.calibration),
            1.1 * disagreement_after(world, world.truth));
}

TEST(Fit, LeavesVignettingAloneWhenNothingMoves) {
  const World world({.moves = false});
  const Fit found = solved(world);
  EXPECT_EQ(found.gaps.cameras_without_vignetting, std::vector<int32_t>{0});
  EXPECT_EQ(found.calibration.cameras[0].vignetting, Camera{}.vignetting);
  EXPECT_LT(world.exposure_error(found.calibration), 0.01);
}

// Adds the other world's photos, as if they had needed six more stops of exposure.
PhotoSet beside(PhotoSet set, const PhotoSet& other, bool shares_the_camera) {
  const auto first_photo = static_cast<int32_t>(set.photos.size());
  set.cameras.resize(shares_the_camera ? 1 : 2);
  for (PhotoSet::Photo photo : other.photos) {
    photo.camera = shares_the_camera ? 0 : 1;
    photo.stops = photo.stops ? std::optional(*photo.stops + 6) : std::nullopt;
    set.photos.push_back(photo);
  }
  for (int64_t point = 0; point < other.fitted.points(); ++point) {
    std::vector track(other.fitted[point].begin(), other.fitted[point].end());
    for (Observation& seen : track) {
      seen.photo += first_photo;
    }
    set.fitted.add(track);
  }
  return set;
}

TEST(Fit, GivesTwoScenesOfOneCameraALevelEach) {
  const World first({});
  const World second({.photos = 14});
  OneThread thread;
  const Calibration both = fit(beside(first.set, second.set, true), thread).calibration;
  const Calibration alone = solved(second).calibration;
  for (int photo = 0; photo < 14; ++photo) {
    EXPECT_NEAR(both.images[12 + photo].exposure, alone.images[photo].exposure, 0.01);
    EXPECT_EQ(both.images[12 + photo].group, 1);
  }
  EXPECT_LT(first.exposure_error(both), 0.01);
  EXPECT_NEAR(average_looks(both).at(0).frame.exposure, 0, 1e-6);
}

TEST(Fit, FitsAnotherCamerasSceneExactlyAsItDoesAlone) {
  const World first({});
  const World second({.photos = 14, .noise = 0.02F, .has_exif = false});
  OneThread thread;
  const Fit both = fit(beside(first.set, second.set, false), thread);
  const Calibration alone = solved(second).calibration;
  EXPECT_TRUE(both.gaps.is_power_assumed);
  EXPECT_EQ(both.gaps.groups, 2);
  EXPECT_EQ(both.calibration.images[17].exposure, alone.images[5].exposure);
  EXPECT_EQ(average_looks(both.calibration).at(1).camera.crf, alone.cameras[0].crf);
}

TEST(Fit, DoesNotDependOnTheThreads) {
  const World world({});
  OneThread thread;
  const Calibration alone = fit(world.set, thread).calibration;
  const Calibration together = solved(world).calibration;
  EXPECT_EQ(alone.cameras[0].crf, together.cameras[0].crf);
  EXPECT_EQ(alone.images[5].color, together.images[5].color);
}

TEST(Fit, SolvesAThousandPhotosAndAMillionObservationsInAMinuteAndTwoGigabytes) {
  // Along a path, and then with every photo overlapping every other, which fills the system.
  for (const int neighbours : {30, 1000}) {
    const World world({.photos = 1000,
                       .points = 125000,
                       .track_length = 8,
                       .neighbours = neighbours,
                       .noise = 0.01F,
                       .outliers = 0.05F});
    ASSERT_EQ(world.set.fitted.observations().size(), 1000000);
    const auto start = std::chrono::steady_clock::now();
    const Fit found = solved(world);
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    std::cout << neighbours << " neighbours: " << time.count() << " s, " << found.iterations
              << " steps, " << usage.ru_maxrss / 1024 << " MiB\n";
    EXPECT_LT(time.count(), 60);
    EXPECT_LT(usage.ru_maxrss * 1024, 2000000000);
    EXPECT_LT(world.exposure_error(found.calibration), 0.05);
  }
}

TEST(SplitTracks, HoldsOutTheOddPoints) {
  PhotoSet set;
  set.photos.resize(2);
  std::vector<FoundTrack> tracks;
  for (uint64_t id = 0; id < 200; ++id) {
    const auto parity = static_cast<float>(id % 2);
    tracks.push_back({id, {{0, {}, {}, parity}, {1, {}, {}, parity}}});
  }
  split_tracks(tracks, set);
  const auto count = [](const Tracks& part, float parity) {
    return std::ranges::count(part.observations(), parity, &Observation::texture);
  };
  EXPECT_EQ(count(set.fitted, 0), 200);
  EXPECT_EQ(count(set.fitted, 1), 0);
  EXPECT_EQ(count(set.held_out, 1), 200);
}

}  // namespace
}  // namespace onepass::calibration
