#include "tool/tracks/descriptors.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace onepass::tool {
namespace {

// The first two are as far apart as any can be.
std::vector<DescriptorValues> some_values(size_t count) {
  std::mt19937 random(count);
  std::vector<DescriptorValues> all(count);
  all[1].fill(kLargestValue);
  for (DescriptorValues& values : std::span(all).subspan(2)) {
    std::ranges::generate(values, [&] { return random() % (kLargestValue + 1); });
  }
  return all;
}

std::vector<Descriptor> all_packed(const std::vector<DescriptorValues>& values) {
  std::vector<Descriptor> descriptors(values.size());
  std::ranges::transform(values, descriptors.begin(), packed);
  return descriptors;
}

int squared_distance(const DescriptorValues& a, const DescriptorValues& b) {
  int sum = 0;
  for (int value = 0; value < kDescriptorValues; ++value) {
    sum += (a[value] - b[value]) * (a[value] - b[value]);
  }
  return sum;
}

TEST(DescriptorTable, GivesExactDistancesWithEveryInstructionSet) {
  const auto queries = some_values(7);
  for (const CpuIsa isa : {CpuIsa::kBaseline, best_cpu_isa()}) {
    for (const size_t count : {2, 32, 101}) {
      const auto entries = some_values(count);
      std::vector<int> expected;
      for (const DescriptorValues& query : queries) {
        for (const DescriptorValues& entry : entries) {
          expected.push_back(squared_distance(query, entry));
        }
      }
      std::vector<int> found(expected.size(), -1);
      DescriptorTable(all_packed(entries), isa)
          .measure(all_packed(queries), [&](int32_t query, std::span<int16_t> distances) {
            std::ranges::copy(distances, &found[query * count]);
          });
      EXPECT_EQ(found, expected);
    }
  }
}

TEST(TakeNearest, GoesFromTheNearestOutwards) {
  std::vector<int16_t> distances(150, 900);
  distances[149] = 3;
  distances[70] = distances[5] = 4;
  for (const int32_t place : {149, 5, 70, 0}) {
    EXPECT_EQ(take_nearest(distances).place, place);
  }
}

}  // namespace
}  // namespace onepass::tool
