#include "onepass/multi_tensor/tensor_table.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

namespace onepass::multi_tensor {
namespace {

TEST(TensorTable, ChunksCoverLongListsOfEmptyAndHugeTensors) {
  std::vector<FlatView<void>> tensors(1500);
  for (size_t index = 0; index < tensors.size(); ++index) {
    tensors[index].size = static_cast<int64_t>(index % 3) * (kChunkElements + 1);
  }
  tensors[301].size = (int64_t{1} << 33) + 7;

  std::vector<int64_t> covered(tensors.size());
  int64_t chunks = 0;
  int tables = 0;
  for_each_table(
      [&](const TensorTable<1>& table) {
        ++tables;
        ASSERT_EQ(table.first_chunk, chunks);
        for (int64_t index = 0; index < table.chunks(); ++index, ++chunks) {
          const Segment chunk = table.chunk(index);
          int64_t& done = covered[table.first_tensor + chunk.line];
          ASSERT_EQ(chunk.start, done);
          ASSERT_GT(chunk.length, 0);
          done += chunk.length;
        }
      },
      tensors);

  EXPECT_EQ(tables, ceil_div(1500, TensorTable<1>::kCapacity));
  EXPECT_EQ(chunks, count_chunks(tensors));
  for (size_t index = 0; index < tensors.size(); ++index) {
    EXPECT_EQ(covered[index], tensors[index].size);
  }
}

}  // namespace
}  // namespace onepass::multi_tensor
