// The baseline's lanes against the scalar functions. They are SSE2 on x86-64 and NEON on aarch64.
#include "onepass/core/lanes.h"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <vector>

namespace onepass {
namespace {

using Values = std::vector<float>;

constexpr int kHalfPatterns = 1 << 16;
constexpr std::array kEdges{
    0.0F,           -0.0F,     1.0F,       -1.0F, 0x1p-149F, kSmallestNormal,
    kLargestFinite, kInfinity, -kInfinity, kNaN,  -kNaN};

// A NaN's sign and payload differ between processors.
uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(std::isnan(value) ? kNaN : value); }

template <typename Out, typename In, typename Function>
std::vector<Out> through_lanes(const std::vector<In>& inputs, const Function& function) {
  std::vector<Out> outputs(inputs.size());
  for_each_lanes(static_cast<int>(inputs.size()), [&]<typename V>(const V&, int first, auto count) {
    function(V::load(&inputs[first], count)).store(&outputs[first], count);
  });
  return outputs;
}

constexpr auto kUnchanged = [](const auto& lanes) { return lanes; };

template <typename T>
void expect_scalar_loads() {
  std::vector<T> halves(kHalfPatterns);
  for (int bits = 0; bits < kHalfPatterns; ++bits) {
    halves[bits].bits = static_cast<uint16_t>(bits);
  }
  const Values loaded = through_lanes<float>(halves, kUnchanged);
  for (int bits = 0; bits < kHalfPatterns; ++bits) {
    ASSERT_EQ(bits_of(loaded[bits]), bits_of(to_float(halves[bits]))) << bits;
  }
}

// Every value of T, the tie above it, and the floats on either side of that tie.
template <typename T>
void expect_scalar_stores() {
  Values values(kEdges.begin(), kEdges.end());
  values.insert(values.end(), {65519.996F, 65520.0F});  // where float16 overflows
  for (int bits = 0; bits + 1 < kHalfPatterns; ++bits) {
    const float low = to_float(T{static_cast<uint16_t>(bits)});
    const float tie = low + (to_float(T{static_cast<uint16_t>(bits + 1)}) - low) / 2;
    values.insert(values.end(),
                  {low, tie, std::nextafter(tie, -kInfinity), std::nextafter(tie, kInfinity)});
  }
  const std::vector<T> stored = through_lanes<T>(values, kUnchanged);
  for (size_t index = 0; index < values.size(); ++index) {
    ASSERT_EQ(bits_of(to_float(stored[index])), bits_of(to_float(from_float<T>(values[index]))))
        << values[index];
  }
}

// From the smallest normal float to the largest, with mantissas of every kind.
Values positive_floats() {
  Values values;
  for (uint32_t bits = bits_of(kSmallestNormal); bits < bits_of(kInfinity); bits += 100003) {
    values.push_back(std::bit_cast<float>(bits));
  }
  return values;
}

TEST(Lanes, LoadEveryHalfAsTheScalarDoes) {
  expect_scalar_loads<Float16>();
  expect_scalar_loads<BFloat16>();
}

TEST(Lanes, RoundToHalvesAsTheScalarDoes) {
  expect_scalar_stores<Float16>();
  expect_scalar_stores<BFloat16>();
}

TEST(Lanes, BoundsTreatNansAndZerosAsTheScalarsDo) {
  const Values values(kEdges.begin(), kEdges.end());
  for (const float bound : kEdges) {
    const Values raised =
        through_lanes<float>(values, [&](const auto& lanes) { return at_least(lanes, bound); });
    const Values lowered =
        through_lanes<float>(values, [&](const auto& lanes) { return at_most(lanes, bound); });
    for (size_t index = 0; index < values.size(); ++index) {
      const float value = values[index];
      EXPECT_EQ(bits_of(raised[index]), bits_of(at_least(value, bound))) << value << ", " << bound;
      EXPECT_EQ(bits_of(lowered[index]), bits_of(at_most(value, bound))) << value << ", " << bound;
    }
  }
}

TEST(Lanes, SquareRootsAreTheScalars) {
  Values values = positive_floats();
  values.insert(values.end(), kEdges.begin(), kEdges.end());
  const Values roots =
      through_lanes<float>(values, [](const auto& lanes) { return fast_square_root(lanes); });
  for (size_t index = 0; index < values.size(); ++index) {
    ASSERT_EQ(bits_of(roots[index]), bits_of(fast_square_root(values[index]))) << values[index];
  }
}

TEST(Lanes, LogarithmsAndPowersFollowTheScalars) {
  const Values values = positive_floats();
  const Values logarithms =
      through_lanes<float>(values, [](const auto& lanes) { return fast_log2(lanes); });
  const Values powers =
      through_lanes<float>(logarithms, [](const auto& lanes) { return fast_exp2(lanes); });
  for (size_t index = 0; index < values.size(); ++index) {
    const float logarithm = fast_log2(values[index]);
    ASSERT_NEAR(logarithms[index], logarithm, 2e-7 * (1 + std::abs(logarithm))) << values[index];
    if (logarithm <= 127) {
      ASSERT_NEAR(powers[index] / fast_exp2(logarithms[index]), 1, 4e-7) << logarithm;
    }
  }
}

}  // namespace
}  // namespace onepass
