// Calibrations as a program without Python uses them.
#include "onepass/calibration/calibration.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "onepass/calibration/file_format.h"

namespace onepass::calibration {
namespace {

Calibration two_cameras() { return {{{"wide"}, {"tele"}}, {{"a.jpg", 1, 0.1F}, {"b.jpg", 0, -2}}}; }

TEST(Calibration, ADocumentReadsBackAndMatchesByName) {
  const Calibration read = from_text(to_text(two_cameras()));
  const Matches matches = match(read, {2, 2, {}, Names{"b.jpg", "a.jpg"}, {{1, 0}}}, false);
  EXPECT_EQ(matches.frames, (std::vector<int64_t>{1, 0}));
  EXPECT_EQ(matches.cameras, (std::vector<int64_t>{1, 0}));
  EXPECT_EQ(read.images[0].exposure, 0.1F);
}

TEST(Calibration, WhatCouldNotBeReadIsNotWritten) {
  Calibration calibration = two_cameras();
  calibration.images[1].name = "a.jpg";
  EXPECT_THROW(to_text(calibration), BadCalibration);
}

TEST(Calibration, GroupsAreKept) {
  Calibration calibration = two_cameras();
  calibration.images[1].group = 3;
  const Calibration read = from_text(to_text(calibration));
  EXPECT_EQ(read.images[0].group, 0);
  EXPECT_EQ(read.images[1].group, 3);
}

TEST(Calibration, TheOptionalKeysAreKeptAndWrittenOnlyWhenSet) {
  Calibration calibration = two_cameras();
  for (const char* key : {"size", "look_stops", "color_space", "group"}) {
    EXPECT_EQ(to_text(calibration).find(key), std::string::npos) << key;
  }
  calibration.cameras[1].size = {4000, 3000};
  calibration.look_stops = {0.1F, -2};
  calibration.is_color_managed = true;
  const Calibration read = from_text(to_text(calibration));
  EXPECT_EQ(read.cameras[0].size, Camera().size);
  EXPECT_EQ(read.cameras[1].size, calibration.cameras[1].size);
  EXPECT_EQ(read.look_stops, calibration.look_stops);
  EXPECT_TRUE(read.is_color_managed);
}

TEST(Calibration, ANameThatIsNotUtf8IsNotWritten) {
  Calibration calibration = two_cameras();
  calibration.images[1].name = "caf\xE9.jpg";
  EXPECT_THROW(to_text(calibration), BadCalibration);
}

TEST(Calibration, TooManyImagesAreNotWritten) {
  Calibration calibration = two_cameras();
  while (std::ssize(calibration.images) <= kMaxImages) {
    calibration.images.push_back({std::to_string(calibration.images.size())});
  }
  EXPECT_THROW(to_text(calibration), BadCalibration);
}

}  // namespace
}  // namespace onepass::calibration
