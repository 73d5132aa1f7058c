// Parallel lists of tensors, cut into equal chunks and described by value.
//
// A table travels in a kernel's parameters: nothing is copied to the device or kept between calls,
// and a CUDA graph captures it whole. Longer lists take several tables.
#pragma once

#include <array>
#include <cstdint>

#include "onepass/core/array_view.h"
#include "onepass/core/index.h"

namespace onepass::multi_tensor {

// The fastest on an H100, from 8,192 to 65,536.
inline constexpr int64_t kChunkElements = 8192;

template <int kLists>
struct TensorTable {
  // On an H100, 13 KB of parameters add 2 us to a launch. They take a tenth off a step on a LoRA's
  // 448 tensors, against 4 KB, and the limit of 32 KB gains no more.
  static constexpr int kCapacity = 13'000 / (9 * kLists + 12);

  // Where this table starts in the whole list.
  int64_t first_tensor = 0;
  int64_t first_chunk = 0;

  int32_t tensors = 0;
  std::array<int32_t, kCapacity + 1> chunk_starts{};
  std::array<int64_t, kCapacity> sizes{};
  std::array<std::array<void*, kCapacity>, kLists> data{};
  std::array<std::array<DType, kCapacity>, kLists> dtypes{};

  [[nodiscard]] ONEPASS_INLINE int64_t chunks() const { return chunk_starts[tensors]; }

  // The segment's line is the tensor's place in this table.
  [[nodiscard]] ONEPASS_INLINE Segment chunk(int64_t index) const {
    // The last tensor that starts at or before the chunk, which passes over empty ones.
    int low = 0;
    for (int high = tensors; high - low > 1;) {
      const int middle = (low + high) / 2;
      (chunk_starts[middle] <= index ? low : high) = middle;
    }
    const int64_t start = (index - chunk_starts[low]) * kChunkElements;
    const int64_t left = sizes[low] - start;
    return {low, start, static_cast<int32_t>(left < kChunkElements ? left : kChunkElements)};
  }

  [[nodiscard]] ONEPASS_INLINE FlatView<void> part(int list, Segment chunk) const {
    const DType dtype = dtypes[list][chunk.line];
    return {{static_cast<char*>(data[list][chunk.line]) + chunk.start * size_of(dtype), dtype},
            chunk.length};
  }
};

template <typename List>
int64_t count_chunks(const List& tensors) {
  int64_t chunks = 0;
  for (const auto& tensor : tensors) {
    chunks += ceil_div(tensor.size, kChunkElements);
  }
  return chunks;
}

// Calls `body(table)` until the lists, whose tensors match in size, are covered.
template <typename Body, typename First, typename... Others>
void for_each_table(const Body& body, const First& first, const Others&... others) {
  TensorTable<1 + sizeof...(Others)> table;
  for (size_t index = 0; index < first.size(); ++index) {
    const int place = table.tensors;
    int list = 0;
    const auto add = [&](const auto& tensor) {
      // One table type serves lists that are read and lists that are written.
      table.data[list][place] = const_cast<void*>(static_cast<const void*>(tensor.data));
      table.dtypes[list++][place] = tensor.dtype;
    };
    add(first[index]);
    (add(others[index]), ...);
    table.sizes[place] = first[index].size;
    table.chunk_starts[place + 1] =
        narrow(table.chunks() + ceil_div(first[index].size, kChunkElements));
    if (++table.tensors == table.kCapacity || index + 1 == first.size()) {
      body(table);
      table.first_tensor += table.tensors;
      table.first_chunk += table.chunks();
      table.tensors = 0;
    }
  }
}

}  // namespace onepass::multi_tensor
