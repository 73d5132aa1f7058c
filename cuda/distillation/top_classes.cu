// find_top_classes on the GPU, with a block for each row.
//
// Each thread streams its part of the row and keeps only its softmax's sums. The top k classes are
// all in the parts of the k threads with the largest maxima, so only those parts are read again.
#include <algorithm>
#include <bit>

#include "launch.cuh"
#include "onepass/distillation/top_classes.h"
#include "pack.cuh"
#include "reduce.cuh"

namespace onepass::losses {
namespace {

constexpr int kThreads = kMostTopClasses;
#if defined(__CUDA_ARCH__) && (__CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900)
constexpr int kBlocksTogether = 2;  // so that one streams while the other sorts
#else
constexpr int kBlocksTogether = 1;
#endif
constexpr int kRun = 8;  // adjacent logits, which fill a sector of memory
constexpr int kStride = kThreads * kRun;

struct Row {
  const float* logits;
  int columns;
  const Levels& levels;

  // Those past the end are -inf.
  [[nodiscard]] __device__ cuda::Floats<kRun> run_at(int column) const {
    cuda::Floats<kRun> values;
    if (column <= columns - kRun) [[likely]] {
      using Wide = cuda::Pack<float, kRun>;
      values = Wide(*reinterpret_cast<const Wide*>(logits + column)).to_floats();
    } else {
#pragma unroll
      for (int index = 0; index < kRun; ++index) {
        values[index] = column + index < columns ? logits[column + index] : levels.absent();
      }
    }
    if (!levels.is_identity()) {
#pragma unroll
      for (float& value : values) {
        value = levels(value);
      }
    }
    return values;
  }
};

// From the largest down. The whole block must call it.
__device__ void sort_keys(ClassKey* keys, int count) {
  const int padded = static_cast<int>(std::bit_ceil(static_cast<unsigned>(count)));
  for (int index = count + cuda::thread_index(); index < padded; index += kThreads) {
    keys[index] = ClassKey{};
  }
  __syncthreads();
  const int pair = cuda::thread_index();
#pragma unroll 1
  for (int size = 2; size <= padded; size *= 2) {
#pragma unroll 1
    for (int distance = size / 2; distance > 0; distance /= 2) {
      const int low = 2 * pair - (pair & (distance - 1));
      if (low < padded) {
        const ClassKey first = keys[low];
        const ClassKey second = keys[low + distance];
        if ((second > first) == ((low & size) == 0)) {
          keys[low] = second;
          keys[low + distance] = first;
        }
      }
      __syncthreads();
    }
  }
}

// Returns the largest level in this thread's part, and gives thread 0 the row's sums.
__device__ float stream_row(const Row& row, SoftmaxSums* sums) {
  const float rate = row.levels.rate();
  SoftmaxSums own{-kLargestFinite, 0};
  float largest = -kInfinity;
  for (int column = cuda::thread_index() * kRun; column < row.columns; column += kStride) {
    const cuda::Floats<kRun> levels = row.run_at(column);
#pragma unroll
    for (const float level : levels) {
      largest = fmaxf(largest, level);
    }
    const float max = fmaxf(own.max, largest);
    own = {max, own.sum * own.fading_to(max, rate)};
#pragma unroll
    for (const float level : levels) {
      own.sum += fast_exp2((level - max) * rate);
    }
  }
  own = cuda::reduce_block<kThreads>(
      own, [&](SoftmaxSums a, SoftmaxSums b) { return merge(a, b, rate); });
  if (cuda::thread_index() == 0) {
    *sums = own;
  }
  return largest;
}

__global__ void __launch_bounds__(kThreads, kBlocksTogether)
    choose_classes(const __grid_constant__ TopClasses top) {
  __shared__ std::array<ClassKey, size_t{2} * kThreads> keys;
  __shared__ std::array<int, kThreads> leaders;
  __shared__ int key_count;
  const RowTile& tile = top.tile;
  const int64_t row_number = tile.first_row + cuda::block_index();
  if (tile.is_dropped(row_number)) {
    return;
  }
  const int64_t token = tile.token(row_number);
  const int thread = cuda::thread_index();
  const Row row{tile.student.row<float>(cuda::block_index()),
                static_cast<int>(tile.student.columns), tile.student_levels};
  const int wanted = std::min(top.count, row.columns);

  keys[thread] = {stream_row(row, &top.sums[token]), thread};
  sort_keys(keys.data(), kThreads);
  leaders[thread] = keys[thread].column();
  // Below every class of the last leader's level.
  ClassKey threshold(keys[wanted - 1].level(), INT32_MAX);
  if (thread == 0) {
    key_count = 0;
  }
  __syncthreads();

  const int runs_each = (row.columns + kStride - 1) / kStride;
#pragma unroll 1
  for (int first = 0; first < wanted * runs_each; first += kThreads) {
    const int run = first + thread;
    const int column = run < wanted * runs_each
                           ? leaders[run / runs_each] * kRun + run % runs_each * kStride
                           : row.columns;
    const cuda::Floats<kRun> levels = row.run_at(column);
#pragma unroll
    for (int index = 0; index < kRun; ++index) {
      const ClassKey key(levels[index], column + index);
      int place = 0;
      if (column + index < row.columns && key > threshold) {
        place = atomicAdd(&key_count, 1);
        keys[place] = key;
      }
      // With many ties the list can fill. Then only its best are kept.
      if (__syncthreads_or(place >= kThreads ? 1 : 0) != 0) [[unlikely]] {
        sort_keys(keys.data(), key_count);
        threshold = keys[wanted - 1];
        if (thread == 0) {
          key_count = wanted;
        }
        __syncthreads();
      }
    }
  }
  sort_keys(keys.data(), key_count);
  if (thread < wanted) {
    top.store(token, thread, keys[thread].level(), keys[thread].column());
  }
}

}  // namespace

void find_top_classes(const CudaContext& context, const TopClasses& top) {
  narrow(top.tile.student.columns + int64_t{2} * kStride);  // a column is an int, with room to step
  cuda::launch(context, choose_classes, top.tile.student.rows, {kThreads}, top);
}

}  // namespace onepass::losses
