// What the surroundings of a feature look like, and exact distances between many such descriptions.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "onepass/core/cpu_isa.h"

namespace onepass::tool {

inline constexpr int kDescriptorValues = 128;
inline constexpr int kLargestValue = 15;

// Two values to a byte. They are so small that any squared distance fits in 16 bits.
using Descriptor = std::array<uint8_t, kDescriptorValues / 2>;
using DescriptorValues = std::array<uint8_t, kDescriptorValues>;

Descriptor packed(const DescriptorValues& values);
DescriptorValues unpacked(const Descriptor& descriptor);

struct Nearest {
  int32_t place;
  int16_t distance;  // squared
};

inline constexpr int16_t kNoDistance = INT16_MAX;

// The first of the smallest, which becomes kNoDistance so that another call finds the next.
Nearest take_nearest(std::span<int16_t> distances);

// Every instruction set gives the same distances.
class DescriptorTable {
 public:
  // Takes a query's place, and its squared distance to each of the table's descriptors.
  using Row = std::function<void(int32_t, std::span<int16_t>)>;

  explicit DescriptorTable(std::span<const Descriptor> descriptors, CpuIsa isa = best_cpu_isa());

  void measure(std::span<const Descriptor> queries, const Row& row) const;

 private:
  size_t count_;
  bool uses_avx2_;
  std::vector<uint8_t> values_;
  std::vector<int16_t> squares_;  // of each descriptor's length
};

}  // namespace onepass::tool
