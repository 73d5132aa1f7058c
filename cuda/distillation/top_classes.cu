// find_top_classes on the GPU: the sums of each box, and then a block for each row, which reads the
// boxes that beat its top classes so far.
#include <algorithm>
#include <bit>

#include "launch.cuh"
#include "onepass/distillation/top_classes.h"
#include "pack.cuh"
#include "reduce.cuh"

namespace onepass::losses {
namespace {

constexpr int kRun = 8;  // adjacent logits, which fill a sector of memory
constexpr int kBoxThreads = kBoxClasses / kRun;
constexpr int kSummingThreads = 256;
constexpr int kLeastThreads = 64;
constexpr int kKeysPerThread = 4;
#if defined(__CUDA_ARCH__) && (__CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900)
constexpr int kLargestBlocksTogether = 2;  // blocks mostly wait, so as many as can must be at work
#else
constexpr int kLargestBlocksTogether = 1;
#endif

// Those past the row's end are -inf.
__device__ cuda::Floats<kRun> run_at(const RowTile& tile, int64_t line, int column,
                                     bool is_converted) {
  const float* logits = tile.student.row<float>(line);
  const auto columns = static_cast<int>(tile.student.columns);
  const Levels& levels = tile.student_levels;
  cuda::Floats<kRun> values;
  if (column <= columns - kRun) [[likely]] {
    using Wide = cuda::Pack<float, kRun>;
    values = Wide(*reinterpret_cast<const Wide*>(logits + column)).to_floats();
  } else {
    const float absent = is_converted ? -kInfinity : levels.absent();
#pragma unroll
    for (int index = 0; index < kRun; ++index) {
      values[index] = column + index < columns ? logits[column + index] : absent;
    }
  }
  if (!is_converted && !levels.is_identity()) {
#pragma unroll
    for (float& value : values) {
      value = levels(value);
    }
  }
  return values;
}

__host__ __device__ int count_boxes(const RowTile& tile) {
  return static_cast<int>(ceil_div(tile.student.columns, kBoxClasses));
}

__global__ void __launch_bounds__(kSummingThreads)
    sum_boxes(const __grid_constant__ RowTile tile, Divider blocks_across, SoftmaxSums* boxes) {
  const auto [line, across] = blocks_across.divide(cuda::block_index());
  const int column = (static_cast<int>(across) * kSummingThreads + cuda::thread_index()) * kRun;
  const cuda::Floats<kRun> levels = run_at(tile, line, column, false);
  const auto larger = [](float a, float b) { return fmaxf(a, b); };  // a NaN shows in the sum
  SoftmaxSums own{-kLargestFinite, 0};
#pragma unroll
  for (const float level : levels) {
    own.max = larger(own.max, level);
  }
  own.max = cuda::reduce_lanes(own.max, kBoxThreads, larger);
#pragma unroll
  for (const float level : levels) {
    own.sum += fast_exp2((level - own.max) * tile.student_levels.rate());
  }
  own.sum = cuda::reduce_lanes(own.sum, kBoxThreads);
  if (column % kBoxClasses == 0 && column < tile.student.columns) {
    boxes[line * count_boxes(tile) + column / kBoxClasses] = own;
  }
}

__device__ int block_threads() { return static_cast<int>(blockDim.x); }

// The best keys that a block has been offered, and some others. The whole block makes every call.
class Leaders {
 public:
  // `wanted` is at most the block's threads, and the first `found` keys are in order.
  __device__ Leaders(ClassKey* keys, int found, int wanted) : keys_(keys), wanted_(wanted) {
    if (cuda::thread_index() == 0) {
      count() = found;
    }
    __syncthreads();
    bar_ = found == wanted ? keys[wanted - 1] : ClassKey{};
  }

  // For classes that come after all that have been offered.
  [[nodiscard]] __device__ bool could_take(float level) const {
    return ClassKey(level, INT32_MAX) > bar_;
  }

  // Each thread offers `key_of(index, level)` for its first `length` levels. Few are taken, so it
  // goes through only those that could be.
  template <typename KeyOf>
  __device__ void offer(const cuda::Floats<kRun>& levels, int length, const KeyOf& key_of) {
    const float least = bar_.level();  // NaN if there is no bar
    unsigned pending = 0;
#pragma unroll
    for (int index = 0; index < kRun; ++index) {
      pending |= index < length && !(levels[index] < least) ? 1U << index : 0;
    }
    for (; __syncthreads_or(static_cast<int>(pending)) != 0; pending &= pending - 1) {
      const int first = __ffs(static_cast<int>(pending)) - 1;
      float level = 0;
#pragma unroll
      for (int index = 0; index < kRun; ++index) {
        level = index == first ? levels[index] : level;
      }
      offer(pending != 0 ? key_of(first, level) : ClassKey{});
    }
  }

  // Leaves the wanted keys in order, and returns how many there are.
  __device__ int drop_the_rest() {
    const int all = count();
    const int kept = std::min(all, wanted_);
    sort(all);
    bar_ = kept == wanted_ ? keys_[kept - 1] : bar_;
    if (cuda::thread_index() == 0) {
      count() = kept;
    }
    __syncthreads();
    return kept;
  }

 private:
  __device__ void offer(ClassKey key) {
    int place = 0;
    if (key > bar_) {
      place = atomicAdd(&count(), 1);
      keys_[place] = key;
    }
    if (__syncthreads_or(place >= (kKeysPerThread - 1) * block_threads() ? 1 : 0) != 0) {
      drop_the_rest();
    }
  }

  __device__ static int& count() {
    __shared__ int held;
    return held;
  }

  // From the largest down.
  __device__ void sort(int count) const {
    const int padded = static_cast<int>(std::bit_ceil(static_cast<unsigned>(count)));
    for (int index = count + cuda::thread_index(); index < padded; index += block_threads()) {
      keys_[index] = ClassKey{};
    }
    __syncthreads();
#pragma unroll 1
    for (int size = 2; size <= padded; size *= 2) {
#pragma unroll 1
      for (int distance = size / 2; distance > 0; distance /= 2) {
#pragma unroll 1
        for (int pair = cuda::thread_index(); pair < padded / 2; pair += block_threads()) {
          const int low = 2 * pair - (pair & (distance - 1));
          const ClassKey first = keys_[low];
          const ClassKey second = keys_[low + distance];
          if ((second > first) == ((low & size) == 0)) {
            keys_[low] = second;
            keys_[low + distance] = first;
          }
        }
        __syncthreads();
      }
    }
  }

  ClassKey* keys_;
  int wanted_;
  ClassKey bar_;
};

// Each thread looks at one box's sums at a time. Those that could lead are then shared out.
__global__ void __launch_bounds__(kMostTopClasses, kLargestBlocksTogether)
    choose_classes(const __grid_constant__ TopClasses top, const SoftmaxSums* all_boxes,
                   bool is_converted) {
  extern __shared__ ClassKey keys[];
  __shared__ std::array<SoftmaxSums, kMostTopClasses / cuda::kWarpSize> per_warp;
  __shared__ int listed;
  auto* list = reinterpret_cast<int*>(keys + ptrdiff_t{kKeysPerThread} * block_threads());
  const RowTile& tile = top.tile;
  const int64_t line = cuda::block_index();
  if (tile.is_dropped(tile.first_row + line)) {
    return;
  }
  const int64_t token = tile.token(tile.first_row + line);
  const int thread = cuda::thread_index();
  if (thread < top.found()) {
    keys[thread] = top.load(token, thread);
  }
  if (thread == 0) {
    listed = 0;
  }
  Leaders leaders(keys, top.found(), top.count);

  const auto merged = [&](SoftmaxSums a, SoftmaxSums b) {
    return merge(a, b, tile.student_levels.rate());
  };
  const int boxes = count_boxes(tile);
  SoftmaxSums own{-kLargestFinite, 0};
  int read = 0;  // of all that have been listed
#pragma unroll 1
  for (int first = 0; first < boxes; first += block_threads()) {
    bool is_listed = false;
    if (first + thread < boxes) {
      const SoftmaxSums box = all_boxes[line * boxes + first + thread];
      own = merged(own, box);
      is_listed = leaders.could_take(box.max);
    }
    if (is_listed) {
      list[atomicAdd(&listed, 1) - read] = first + thread;
    }
    const int count = __syncthreads_count(is_listed ? 1 : 0);
#pragma unroll 1
    for (int place = 0; place < count; place += block_threads() / kBoxThreads) {
      const int own_place = place + thread / kBoxThreads;
      const int column = own_place < count
                             ? list[own_place] * kBoxClasses + thread % kBoxThreads * kRun
                             : boxes * kBoxClasses;
      leaders.offer(run_at(tile, line, column, is_converted),
                    static_cast<int>(tile.student.columns) - column,
                    [&](int index, float level) { return top.key(level, column + index); });
    }
    read += count;
  }

  own = cuda::reduce_lanes(own, cuda::kWarpSize, merged);
  if (cuda::lane_index() == 0) {
    per_warp[cuda::warp_index()] = own;
  }
  if (thread < leaders.drop_the_rest()) {
    top.store(token, thread, keys[thread]);
  }
  if (thread == 0) {
    for (int warp = 1; warp < block_threads() / cuda::kWarpSize; ++warp) {
      own = merged(own, per_warp[warp]);
    }
    top.add_sums(token, own);
  }
}

}  // namespace

void choose_from_boxes(const CudaContext& context, const TopClasses& top, const SoftmaxSums* boxes,
                       bool is_converted) {
  // A class is an int, with room to step.
  narrow(top.tile.first_class + top.tile.student.columns + int64_t{kSummingThreads} * kRun);
  const int threads =
      std::max(static_cast<int>(std::bit_ceil(static_cast<unsigned>(top.count))), kLeastThreads);
  constexpr int kThreadBytes = kKeysPerThread * sizeof(ClassKey) + sizeof(int);
  cuda::launch(context, choose_classes, top.tile.student.rows, {threads, threads * kThreadBytes},
               top, boxes, is_converted);
}

void find_top_classes(const CudaContext& context, const TopClasses& top) {
  const RowsView<const void>& logits = top.tile.student;
  const int64_t across = ceil_div(logits.columns, int64_t{kSummingThreads} * kRun);
  auto* boxes = context.scratch.array<SoftmaxSums>(logits.rows * count_boxes(top.tile));
  cuda::launch(context, sum_boxes, logits.rows * across, {kSummingThreads}, top.tile,
               Divider(across), boxes);
  choose_from_boxes(context, top, boxes, false);
}

}  // namespace onepass::losses
