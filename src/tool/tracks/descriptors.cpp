#include "tool/tracks/descriptors.h"

#include <algorithm>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace onepass::tool {
namespace {

constexpr size_t kHalf = kDescriptorValues / 2;
// A tile of products that fills AVX2's registers.
constexpr size_t kQueriesAtOnce = 4;
constexpr size_t kBlock = 32;

static_assert(kDescriptorValues * kLargestValue * kLargestValue < kNoDistance);

using Queries = std::array<DescriptorValues, kQueriesAtOnce>;

int16_t dot(const uint8_t* a, const uint8_t* b) {
  uint16_t sum = 0;
  for (size_t value = 0; value < kDescriptorValues; ++value) {
    sum += a[value] * b[value];
  }
  return static_cast<int16_t>(sum);
}

// The table holds one descriptor after another. `products` has a row of `count` for each query.
void multiply_plainly(const Queries& queries, const uint8_t* table, size_t count,
                      int16_t* products) {
  for (size_t entry = 0; entry < count; ++entry) {
    for (size_t query = 0; query < kQueriesAtOnce; ++query) {
      products[query * count + entry] =
          dot(queries[query].data(), table + entry * kDescriptorValues);
    }
  }
}

// A block holds the first two values of each of its descriptors, then the next two, and so on. So
// each lane of a register sums one whole product, and no sum runs across lanes.
size_t place_in_blocks(size_t entry, size_t value) {
  return entry / kBlock * kBlock * kDescriptorValues + value / 2 * 2 * kBlock + entry % kBlock * 2 +
         value % 2;
}

#ifdef __x86_64__
[[gnu::target("avx2")]] void multiply_blocks(const Queries& queries, const uint8_t* table,
                                             size_t count, int16_t* products) {
  // Each pair twice, since spreading 32 bits over a register is only a load.
  uint32_t pairs[kHalf][kQueriesAtOnce];
  for (size_t query = 0; query < kQueriesAtOnce; ++query) {
    for (size_t pair = 0; pair < kHalf; ++pair) {
      pairs[pair][query] =
          (queries[query][2 * pair] | queries[query][2 * pair + 1] << 8) * 0x10001U;
    }
  }
  const auto* next = reinterpret_cast<const __m256i*>(table);
  for (size_t first = 0; first < count; first += kBlock) {
    __m256i sums[kQueriesAtOnce][2]{};
    for (const auto& pair : pairs) {
      const __m256i low = _mm256_loadu_si256(next++);
      const __m256i high = _mm256_loadu_si256(next++);
      for (size_t query = 0; query < kQueriesAtOnce; ++query) {
        const __m256i factors = _mm256_set1_epi32(static_cast<int>(pair[query]));
        sums[query][0] = _mm256_add_epi16(sums[query][0], _mm256_maddubs_epi16(low, factors));
        sums[query][1] = _mm256_add_epi16(sums[query][1], _mm256_maddubs_epi16(high, factors));
      }
    }
    for (size_t query = 0; query < kQueriesAtOnce; ++query) {
      auto* row = reinterpret_cast<__m256i*>(products + query * count + first);
      _mm256_storeu_si256(row, sums[query][0]);
      _mm256_storeu_si256(row + 1, sums[query][1]);
    }
  }
}
#else
constexpr auto multiply_blocks = multiply_plainly;  // never chosen
#endif

}  // namespace

Descriptor packed(const DescriptorValues& values) {
  Descriptor descriptor{};
  for (size_t byte = 0; byte < kHalf; ++byte) {
    descriptor[byte] = static_cast<uint8_t>(values[byte] | values[kHalf + byte] << 4);
  }
  return descriptor;
}

DescriptorValues unpacked(const Descriptor& descriptor) {
  DescriptorValues values{};
  for (size_t byte = 0; byte < kHalf; ++byte) {
    values[byte] = descriptor[byte] & kLargestValue;
    values[kHalf + byte] = descriptor[byte] >> 4;
  }
  return values;
}

Nearest take_nearest(std::span<int16_t> distances) {
  // The least of each run is found with vector instructions, and only one run is searched.
  constexpr size_t kRun = 64;
  int16_t least = kNoDistance;
  size_t start = 0;
  for (size_t first = 0; first < distances.size(); first += kRun) {
    int16_t least_here = kNoDistance;
    for (const int16_t distance :
         distances.subspan(first, std::min(kRun, distances.size() - first))) {
      least_here = std::min(least_here, distance);
    }
    start = least_here < least ? first : start;
    least = std::min(least, least_here);
  }
  const auto found = std::ranges::find(distances.subspan(start), least);
  *found = kNoDistance;
  return {static_cast<int32_t>(found - distances.begin()), least};
}

DescriptorTable::DescriptorTable(std::span<const Descriptor> descriptors, CpuIsa isa)
    : count_(descriptors.size()),
      uses_avx2_(isa >= CpuIsa::kAvx2),
      squares_((count_ + kBlock - 1) / kBlock * kBlock) {
  values_.resize(squares_.size() * kDescriptorValues);
  for (size_t entry = 0; entry < count_; ++entry) {
    const DescriptorValues values = unpacked(descriptors[entry]);
    squares_[entry] = dot(values.data(), values.data());
    for (size_t value = 0; value < kDescriptorValues; value += 2) {
      const size_t place =
          uses_avx2_ ? place_in_blocks(entry, value) : entry * kDescriptorValues + value;
      std::copy_n(&values[value], 2, &values_[place]);
    }
  }
}

void DescriptorTable::measure(std::span<const Descriptor> queries, const Row& row) const {
  const size_t width = squares_.size();
  std::vector<int16_t> products(kQueriesAtOnce * width);
  for (size_t first = 0; first < queries.size(); first += kQueriesAtOnce) {
    const size_t some = std::min(kQueriesAtOnce, queries.size() - first);
    Queries values{};
    std::ranges::transform(queries.subspan(first, some), values.begin(), unpacked);
    (uses_avx2_ ? multiply_blocks : multiply_plainly)(values, values_.data(), width,
                                                      products.data());
    for (size_t query = 0; query < some; ++query) {
      const std::span distances = std::span(products).subspan(query * width, count_);
      const int16_t own = dot(values[query].data(), values[query].data());
      for (size_t entry = 0; entry < distances.size(); ++entry) {
        distances[entry] = static_cast<int16_t>(own + squares_[entry] - 2 * distances[entry]);
      }
      row(static_cast<int32_t>(first + query), distances);
    }
  }
}

}  // namespace onepass::tool
