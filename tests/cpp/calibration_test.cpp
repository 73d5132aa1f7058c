// Calibrations as a program without Python uses them.
#include "onepass/calibration/calibration.h"

#include <gtest/gtest.h>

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

}  // namespace
}  // namespace onepass::calibration
