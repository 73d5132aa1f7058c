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
  const Calibration read = read_document(write_document(two_cameras()));
  const Matches matches = match(read, {2, 2, {}, Names{"b.jpg", "a.jpg"}, {{1, 0}}}, false);
  EXPECT_EQ(matches.frames, (std::vector<int64_t>{1, 0}));
  EXPECT_EQ(matches.cameras, (std::vector<int64_t>{1, 0}));
  EXPECT_EQ(read.images[0].exposure, 0.1F);
}

TEST(Calibration, WhatCouldNotBeReadIsNotWritten) {
  Calibration calibration = two_cameras();
  calibration.images[1].name = "a.jpg";
  EXPECT_THROW(write_document(calibration), BadCalibration);
}

TEST(Calibration, GroupsAreKept) {
  Calibration calibration = two_cameras();
  calibration.images[1].group = 3;
  const Calibration read = read_document(write_document(calibration));
  EXPECT_EQ(read.images[0].group, 0);
  EXPECT_EQ(read.images[1].group, 3);
}

TEST(Calibration, TooManyImagesAreNotWritten) {
  Calibration calibration = two_cameras();
  while (std::ssize(calibration.images) <= kMaxImages) {
    calibration.images.push_back({std::to_string(calibration.images.size())});
  }
  EXPECT_THROW(write_document(calibration), BadCalibration);
}

}  // namespace
}  // namespace onepass::calibration
