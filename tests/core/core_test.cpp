#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <random>

#include "onepass/core/array_view.h"
#include "onepass/core/dtype.h"
#include "onepass/core/index.h"
#include "onepass/core/scalar_math.h"

namespace onepass {
namespace {

constexpr int64_t kTwoTo31 = int64_t{1} << 31;

TEST(Narrow, RefusesWhatDoesNotFit) {
  EXPECT_EQ(narrow(kTwoTo31 - 1), INT32_MAX);
  EXPECT_THROW(narrow(kTwoTo31), Error);
  EXPECT_THROW(narrow(-kTwoTo31 - 1), Error);
}

TEST(Divider, AgreesWithDivisionOverAll63Bits) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): failures must repeat
  const auto any_size = [&] { return static_cast<int64_t>(random() >> (1 + random() % 63)); };
  for (int trial = 0; trial < 20000; ++trial) {
    const int64_t divisor = trial < 63 ? int64_t{1} << trial : any_size() | 1 << (trial % 2);
    const Divider divider(divisor);
    for (const int64_t dividend : {int64_t{0}, divisor - 1, divisor, any_size(), INT64_MAX}) {
      const auto [quotient, remainder] = divider.divide(dividend);
      ASSERT_EQ(quotient, dividend / divisor) << dividend << " / " << divisor;
      ASSERT_EQ(remainder, dividend % divisor);
    }
  }
}

TEST(Segments, CoverEveryLineOnce) {
  for (const int64_t length : {int64_t{1}, int64_t{256}, int64_t{50257}, 5 * kTwoTo31 + 3}) {
    const Segments segments(3, length, 8192, 100);
    EXPECT_LE(segments.per_line(), 100);
    int64_t covered = 0;
    for (int64_t index = 0; index < segments.count(); ++index) {
      const Segment segment = segments[index];
      ASSERT_EQ(segment.line * length + segment.start, covered);
      ASSERT_EQ(segment.start % Segments::kGranule, 0);
      ASSERT_GT(segment.length, 0);
      covered += segment.length;
    }
    EXPECT_EQ(covered, 3 * length);
  }
}

TEST(RowOffsets, FollowStridesPast32Bits) {
  RowOffsets offsets;
  ASSERT_TRUE(offsets.add_outer(7, 50));
  ASSERT_TRUE(offsets.add_outer(3, 4 * kTwoTo31));
  EXPECT_EQ(offsets[6], 300);
  EXPECT_EQ(offsets[16], 8 * kTwoTo31 + 100);
}

TEST(RowOffsets, MergeWhatTheyCanAndRefuseTheRest) {
  RowOffsets contiguous;
  RowOffsets gapped;
  for (int dim = 0; dim < 10; ++dim) {
    EXPECT_TRUE(contiguous.add_outer(2, int64_t{1} << dim));
    EXPECT_EQ(gapped.add_outer(2, int64_t{1} << (2 * dim)), dim < RowOffsets::kMaxDims);
  }
  EXPECT_EQ(contiguous[1000], 1000);
}

template <typename T>
void expect_nearest_even_rounding(uint16_t infinity_bits) {
  for (uint16_t bits = 0; bits < infinity_bits - 1; ++bits) {
    const auto next = static_cast<uint16_t>(bits + 1);
    const float low = to_float(T{bits});
    const float middle = low + (to_float(T{next}) - low) / 2;
    ASSERT_EQ(from_float<T>(low).bits, bits);
    ASSERT_EQ(from_float<T>(-low).bits, bits | 0x8000);
    ASSERT_EQ(from_float<T>(std::nextafter(middle, 0.0F)).bits, bits);
    ASSERT_EQ(from_float<T>(middle).bits, bits % 2 == 0 ? bits : next);
    ASSERT_EQ(from_float<T>(std::nextafter(middle, kInfinity)).bits, next);
  }
  EXPECT_EQ(to_float(from_float<T>(kLargestFinite)), kInfinity);
  EXPECT_TRUE(std::isnan(to_float(from_float<T>(kNaN))));
}

TEST(DType, Float16RoundsToNearestEven) {
  EXPECT_EQ(to_float(Float16{0x3C00}), 1.0F);
  EXPECT_EQ(to_float(Float16{1}), 0x1p-24F);
  expect_nearest_even_rounding<Float16>(0x7C00);
}

TEST(DType, BFloat16RoundsToNearestEven) {
  EXPECT_EQ(to_float(BFloat16{0x3F80}), 1.0F);
  expect_nearest_even_rounding<BFloat16>(0x7F80);
}

}  // namespace
}  // namespace onepass
