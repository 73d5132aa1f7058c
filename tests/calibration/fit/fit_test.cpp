#include <malloc.h>

#include "onepass/calibration/fit/groups.h"
#include "onepass/calibration/fit/pairs.h"
#include "onepass/calibration/fit/split.h"
#include "world.h"

namespace onepass::calibration {
namespace {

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

TEST(Fit, GivesEachSettingOfALensItsVignettingAndAllOneResponse) {
  const World world({.settings = 3, .weakening = 0.4F});
  const Calibration found = solved(world).calibration;
  for (int camera = 0; camera < 3; ++camera) {
    EXPECT_NEAR(corner_share(found, camera), corner_share(world.truth, camera), 0.01);
    EXPECT_EQ(found.cameras[camera].crf, found.cameras[0].crf);
  }
  EXPECT_LT(world.exposure_error(found), 0.01);
}

TEST(Fit, GivesASettingThatOverlapsNothingTheVignettingOfTheOneItIsTiedTo) {
  World world({});
  for (const int32_t camera : {1, 2}) {
    world.set.cameras.emplace_back().same_body = 0;
    world.set.photos.push_back({"", camera, std::nullopt});
  }
  world.set.ties.push_back({0, 1, 0.5F});
  const Fit found = solved(world);
  EXPECT_NEAR(corner_share(found.calibration, 1), corner_share(world.truth), 0.02);
  EXPECT_EQ(found.gaps.cameras_without_vignetting, std::vector<int32_t>{2});
}

TEST(Disagreement, IsNotLoweredByWashingOut) {
  const World world({.noise = 0.01F});
  const double honest = disagreement_after(world, world.truth);
  const auto washed = [&](const auto& change) {
    Calibration calibration = world.truth;
    change(calibration);
    return disagreement_after(world, calibration);
  };
  // Undoing a steeper response flattens the photos, and lifts their blacks.
  for (const int value : {0, 2}) {
    for (const float more : {0.5F, 3.0F}) {
      EXPECT_GT(washed([&](Calibration& wrong) {
                  for (auto& crf : wrong.cameras[0].crf) {
                    crf[value] += more;
                  }
                }),
                honest);
    }
  }
  // Undoing more colourful primaries desaturates them.
  EXPECT_GT(washed([](Calibration& wrong) {
              for (Image& image : wrong.images) {
                image.color = {-4, -4, 4, -2, -2, 4, image.color[6], image.color[7]};
              }
            }),
            honest);
  // Too much vignetting burns the corners, and too little exposure everything.
  EXPECT_GT(
      washed([](Calibration& wrong) { wrong.cameras[0].vignetting.fill({0, 0, -2.6F, 0, 0}); }),
      2 * honest);
  EXPECT_NEAR(washed([](Calibration& wrong) {
                for (Image& image : wrong.images) {
                  image.exposure -= 4;
                }
              }),
              honest, 0.01 * honest);
}

TEST(Disagreement, IsNotLoweredByACameraForEachPhoto) {
  World world({.noise = 0.01F});
  const double honest = disagreement_after(world, solved(world).calibration);
  world.set.cameras.resize(world.set.photos.size());
  for (int32_t camera = 0; PhotoSet::Photo& photo : world.set.photos) {
    photo.camera = camera++;
  }
  EXPECT_GT(disagreement_after(world, solved(world).calibration), honest);
}

TEST(Disagreement, PointsAtThePhotoThatIsWrong) {
  World world({});
  world.set.photos.emplace_back();
  world.truth.images.emplace_back();
  world.truth.images[3].exposure += 0.5F;
  const auto photos = disagreements(world.set, world.truth).photos;
  const auto after = [](const auto& photo) { return photo ? photo->after : 0; };
  EXPECT_EQ(std::ranges::max_element(photos, {}, after) - photos.begin(), 3);
  EXPECT_FALSE(photos.back().has_value());
}

// Counts the tasks that it is given, and the memory in use whenever it is.
class Meter final : public ThreadPool {
 public:
  int64_t tasks = 0;
  size_t most_bytes = 0;

 private:
  static size_t bytes_in_use() { return mallinfo2().uordblks + mallinfo2().hblkhd; }

  void run(int64_t count, int64_t /*grain*/, const Range& range) override {
    range(0, count);
    tasks += count;
    most_bytes = std::max(most_bytes, std::max(bytes_in_use(), at_start_) - at_start_);
  }

  size_t at_start_ = bytes_in_use();
};

TEST(Fit, TakesWorkAndMemoryInStepWithThePhotos) {
  std::array<Meter, 2> meters;
  for (const int times : {1, 8}) {
    const World world({.photos = 125 * times,
                       .points = 2000 * times,
                       .track_length = 8,
                       .neighbours = 30,
                       .noise = 0.01F,
                       .outliers = 0.05F});
    Meter& meter = meters[times / 8] = Meter();
    EXPECT_LT(world.exposure_error(fit(world.set, meter).calibration), 0.1);
    EXPECT_LE(meter.most_bytes, 1000 * world.set.fitted.observations().size());
  }
  EXPECT_LE(meters[1].tasks, 12 * meters[0].tasks);
  EXPECT_LE(meters[1].most_bytes, 9 * meters[0].most_bytes);
}

TEST(Fit, SolvesPhotosThatAllOverlap) {
  const World world({.photos = 150,
                     .points = 6000,
                     .track_length = 8,
                     .neighbours = 150,
                     .noise = 0.01F,
                     .outliers = 0.05F});
  EXPECT_LT(world.exposure_error(solved(world).calibration), 0.05);
}

TEST(SplitTracks, TiesEachFrameOfATimeLapseToAFewOthers) {
  constexpr int32_t kFrames = 2000;
  PhotoSet set;
  set.photos.resize(kFrames);
  std::vector<FoundTrack> tracks;
  for (uint64_t id = 0; id < 600; ++id) {
    FoundTrack& track = tracks.emplace_back(FoundTrack{id, {}});
    for (int32_t frame = 0; frame < kFrames; ++frame) {
      track.observations.push_back({frame});
    }
  }
  split_tracks(std::move(tracks), set);
  EXPECT_LE(set.fitted.observations().size(), 200 * kFrames);
  Groups groups(kFrames);
  const std::vector<PhotoPair> pairs = overlapping_pairs(set);
  for (const PhotoPair& pair : pairs) {
    groups.join(pair.first, pair.second);
  }
  EXPECT_LE(pairs.size(), 30 * kFrames);
  EXPECT_EQ(std::ranges::max(groups.numbers()), 0);
}

TEST(SplitTracks, KeepsTheFewPointsThatJoinTwoStrips) {
  PhotoSet set;
  set.photos.resize(4);
  std::vector<FoundTrack> tracks;
  for (uint64_t id = 0; id < 100'000; ++id) {
    const int32_t first = id < 8 ? 1 : static_cast<int32_t>(id & 2);
    tracks.push_back({2 * id, {{first}, {first + 1}}});
  }
  split_tracks(std::move(tracks), set);
  set.held_out = {};
  const std::vector<PhotoPair> pairs = overlapping_pairs(set);
  ASSERT_EQ(pairs.size(), 3);
  EXPECT_EQ(std::tuple(pairs[1].first, pairs[1].second, pairs[1].points), std::tuple(1, 2, 8));
  EXPECT_LE(pairs[0].points, 1500);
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
