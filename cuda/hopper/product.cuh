// left * right^T in bfloat16 on Hopper's tensor cores, with an epilogue in place of a stored
// result.
//
// A block stays on its multiprocessor and has three groups of four warps. One thread of the first
// loads the operands. The other two groups take tiles in turn: one multiplies while the other runs
// its epilogue, so an epilogue of a dozen instructions a value takes no time of its own.
// Two blocks form a cluster, on neighbouring tiles, and each loads half of the operand they share.
//
// An epilogue has a type `Row`, for what it needs to know about a row, and two functions:
//   Row load(Place, int owned_row) const;
//   void operator()(Boxes&, Place, const Row& owned, const BoxWriter&) const;
//
// There can also be two products of the same shape. Then each group takes one product's part of
// every tile, with an epilogue of its own. Their epilogues never overlap, and each sees what the
// one before it wrote, so the first can hand its tile to the second.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <algorithm>
#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "hopper/pair_queue.cuh"
#include "hopper/schedule.cuh"
#include "hopper/tile.cuh"

namespace onepass::cuda::hopper {

inline constexpr int kGroupThreads = 4 * kWarpSize;
inline constexpr int kProductThreads = 3 * kGroupThreads;
inline constexpr int kStages = 5;
// A tile can be a single stage, and the loading thread publishes each pair a turn early.
static_assert(PairQueue::kTurns >= kStages + 2);

struct Operands {
  CUtensorMap left, right;
  int steps;  // along the inner dimension
};

template <size_t kCount>
struct Products {
  std::array<Operands, kCount> operands;
  CUtensorMap out;  // for the epilogue's BoxWriter, if it uses that
  Schedule schedule;
};

struct SharedMemory {
  struct Stage {
    std::array<uint8_t, size_t{kTileRows} * kBoxRowBytes> left;
    std::array<uint8_t, size_t{kTileColumns} * kBoxRowBytes> right;
  };
  using Staging = std::array<std::array<uint8_t, BoxWriter::kBytes>, kGroupThreads / kWarpSize>;

  std::array<Stage, kStages> stages;
  std::array<uint64_t, kStages> is_full, is_free;
  PairQueue queue;
  // For each group. Of two products only the second may store tiles, so then there is just one.
  alignas(1024) std::array<Staging, 2> staging;
};

// A place in the ring of stages.
struct Cursor {
  int stage = 0;
  uint32_t phase = 0;

  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }
  __device__ void skip(int steps) {
    const auto ahead = static_cast<unsigned>(stage + steps);
    stage = static_cast<int>(ahead % kStages);
    phase ^= ahead / kStages % 2;
  }
};

__device__ inline int cluster_count() { return static_cast<int>(gridDim.x) / kClusterBlocks; }

// A shared operand's box is half a tile, and lands in both blocks.
__device__ __forceinline__ void load_operand(const CUtensorMap& map, bool is_shared, uint8_t* stage,
                                             int tile_rows, int row, int step, uint64_t* is_full) {
  constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  if (is_shared) {
    constexpr uint16_t kBothBlocks = 0b11;
    const int offset = rank_in_cluster() * (tile_rows / 2);
    cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map, is_full, kBothBlocks, kHint,
                                           &stage[ptrdiff_t{offset} * kBoxRowBytes],
                                           step * kBoxColumns, row + offset);
  } else {
    cute::SM90_TMA_LOAD_2D::copy(&map, is_full, kHint, stage, step * kBoxColumns, row);
  }
}

template <size_t kCount>
__device__ __forceinline__ void load_tiles(const Products<kCount>& products, SharedMemory& shared,
                                           int visited) {
  const Schedule& schedule = products.schedule;
  const int pairs = visited * schedule.pairs_in_strip;
  // A cluster's first two pairs are fixed. It draws each later one two turns early, so that no warp
  // waits for the answer.
  const int fixed_pairs = 2 * cluster_count();
  int drawn = static_cast<int>(cluster_index()) - cluster_count();
  shared.queue.publish(0, static_cast<int>(cluster_index()));
  Cursor cursor;
  for (unsigned turn = 0;; ++turn) {
    const int pair = shared.queue.wait_for(turn);
    if (pair >= pairs) {
      return;
    }
    shared.queue.publish(turn + 1, fixed_pairs + drawn);
    if (rank_in_cluster() == 0) {
      drawn = schedule.draw(pairs);
    }
    const Place place = schedule.place(pair, visited);
#pragma unroll
    for (const Operands& operands : products.operands) {
#pragma unroll 1
      for (int step = 0; step < operands.steps; ++step, cursor.advance()) {
        SharedMemory::Stage& stage = shared.stages[cursor.stage];
        uint64_t* is_full = &shared.is_full[cursor.stage];
        Barrier::wait(&shared.is_free[cursor.stage], cursor.phase ^ 1);
        Barrier::arrive_and_expect_tx(is_full, sizeof(stage));
        load_operand(operands.left, !schedule.is_stacked, stage.left.data(), kTileRows, place.row,
                     step, is_full);
        load_operand(operands.right, schedule.is_stacked, stage.right.data(), kTileColumns,
                     place.column, step, is_full);
      }
    }
  }
}

// How the tensor cores find an operand: its address, 1,024 bytes from one eight rows to the next,
// and the swizzle of 128 bytes.
__device__ __forceinline__ uint64_t describe(uint32_t address) {
  constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{8 * kBoxRowBytes / 16} << 32 | 1 << 16;
  return kLayout | (address & 0x3FFFF) / 16;
}

template <size_t... kIndices>
__device__ __forceinline__ void multiply_add(uint64_t left, uint64_t right, HalfTile& sums,
                                             bool adds,
                                             std::index_sequence<kIndices...> /*indices*/) {
  namespace gmma = cute::SM90::GMMA;
  gmma::MMA_64x192x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>::fma(
      left, right, sums[kIndices / kBoxValues][kIndices % kBoxValues]...,
      adds ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// Keeps the compiler from moving a use of the sums past the wait for the tensor cores.
__device__ __forceinline__ void pin(Accumulators& sums) {
#pragma unroll
  for (HalfTile& half : sums) {
#pragma unroll
    for (Box& box : half) {
      for_each_value(box, [](float& value, int, int) { cute::warpgroup_fence_operand(value); });
    }
  }
}

__device__ __forceinline__ void multiply_stage(const SharedMemory::Stage& stage, bool adds,
                                               Accumulators& sums) {
  constexpr int kDepth = 16;
  const uint64_t left = describe(shared_address(stage.left.data()));
  const uint64_t right = describe(shared_address(stage.right.data()));
  cute::warpgroup_arrive();
#pragma unroll
  for (int inner = 0; inner < kBoxColumns; inner += kDepth) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int along = inner * int{sizeof(BFloat16)};
      multiply_add(left + (half * kHalfRows * kBoxRowBytes + along) / 16, right + along / 16,
                   sums[half], adds || inner > 0,
                   std::make_index_sequence<size_t{kTileBoxes} * kBoxValues>());
    }
  }
  cute::warpgroup_commit_batch();
}

// Each warp tells both blocks, since both write to the stage.
__device__ __forceinline__ void release(SharedMemory& shared, int stage, int lane) {
  Barrier::arrive(&shared.is_free[stage], lane, lane < kClusterBlocks ? 1 : 0);
}

// The last step is still running when it returns. The caller has to release that stage.
__device__ __forceinline__ int start_tile(SharedMemory& shared, int steps, Cursor& cursor,
                                          Accumulators& sums) {
  pin(sums);
  const int lane = fresh_lane();
  int previous = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, cursor.advance()) {
    Barrier::wait(&shared.is_full[cursor.stage], cursor.phase);
    multiply_stage(shared.stages[cursor.stage], step > 0, sums);
    cute::warpgroup_wait<1>();
    if (step > 0) {
      release(shared, previous, lane);
    }
    previous = cursor.stage;
  }
  return previous;
}

// A group may only wait for stages once the other has passed all of its own: a barrier remembers
// just one phase. With two products, an epilogue also waits for the other group's to end.
template <bool kIsAlone>
class Turns {
 public:
  __device__ explicit Turns(int group) : group_(group) {}

  // Whether it is the block's first pair, or its last.
  __device__ __forceinline__ void take(bool is_first) const {
    if (!is_first || (!kIsAlone && group_ == 1)) {
      if constexpr (!kIsAlone) {
        announce(kEpilogueHasEnded + group_);
      }
      wait_for(kHasTurn + group_);
    }
  }
  __device__ __forceinline__ void pass(bool is_last) const {
    if (!is_last || (!kIsAlone && group_ == 0)) {
      announce(kHasTurn + 1 - group_);
    }
    if constexpr (!kIsAlone) {
      wait_for(kEpilogueHasEnded + 1 - group_);
    }
  }
  __device__ __forceinline__ void leave() const {
    if (!kIsAlone && group_ == 0) {
      announce(kEpilogueHasEnded + group_);
    }
  }

 private:
  // The hardware's barriers, of which each group has these two.
  static constexpr int kHasTurn = 1;
  static constexpr int kEpilogueHasEnded = 3;

  __device__ __forceinline__ static void wait_for(int barrier) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(2 * kGroupThreads) : "memory");
  }
  __device__ __forceinline__ static void announce(int barrier) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(2 * kGroupThreads) : "memory");
  }

  int group_;
};

template <size_t kCount, typename Epilogue>
__device__ __forceinline__ void multiply_tiles(const Products<kCount>& products,
                                               SharedMemory& shared, int visited, int group,
                                               const Epilogue& epilogue) {
  constexpr bool kIsAlone = kCount == 1;
  const Schedule& schedule = products.schedule;
  const int pairs = visited * schedule.pairs_in_strip;
  const int steps = products.operands[kIsAlone ? 0 : group].steps;
  const int others_steps = products.operands[kIsAlone ? 0 : 1 - group].steps;
  const Turns<kIsAlone> turns(group);
  Cursor cursor;
  cursor.skip(group * others_steps);
  // Outside the loop, which makes the compiler run the epilogue in these same registers.
  Accumulators sums{};
  const int warp = uniform(warp_index() % 4);
  bool is_last = false;
  for (unsigned turn = kIsAlone ? group : 0; !is_last; turn += kIsAlone ? 2 : 1) {
    const int pair = uniform(shared.queue.wait_for(turn));
    if (pair >= pairs) {
      break;
    }
    const Place found = schedule.place(pair, visited);
    const Place place{uniform(found.row), uniform(found.column), warp};
    const typename Epilogue::Row owned =
        epilogue.load(place, min(place.owned_row(), schedule.rows - 1));
    turns.take(turn == 0);
    const int last_stage = start_tile(shared, steps, cursor, sums);
    is_last = uniform(shared.queue.wait_for(turn + 1)) >= pairs;
    turns.pass(is_last);
    cute::warpgroup_wait<0>();
    pin(sums);
    release(shared, last_stage, fresh_lane());
    cursor.skip(others_steps);
    if (place.row < schedule.rows && place.column < schedule.columns) {
      const BoxWriter writer(&products.out, shared.staging[kIsAlone ? group : 0][warp].data());
      Boxes boxes(sums);
      epilogue(boxes, place, owned, writer);
    }
  }
  turns.leave();
  BoxWriter::wait();
}

// `multiply_as(shared, visited, group)` is what the multiplying groups do.
template <size_t kCount, typename MultiplyAs>
__device__ __forceinline__ void run_block(const Products<kCount>& products,
                                          const MultiplyAs& multiply_as) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<SharedMemory*>(shared_bytes);
  const int visited = products.schedule.visited_strips();
  if (cluster_index() >= int64_t{visited} * products.schedule.pairs_in_strip) {
    return;
  }
  if (thread_index() < kStages) {
    Barrier::init(&shared.is_full[thread_index()], 1);
    Barrier::init(&shared.is_free[thread_index()], kClusterBlocks * kGroupThreads / kWarpSize);
  }
  if (thread_index() < int{PairQueue::kTurns}) {
    shared.queue.open(thread_index());
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();

  // The multiplying groups get nearly all of the registers. Neither block may leave while the other
  // can still signal to it.
  const int role = uniform(thread_index() / kGroupThreads);
  if (role == 0) {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (uniform(warp_index()) == 0 && cute::elect_one_sync() != 0) {
      load_tiles(products, shared, visited);
    }
    __syncwarp();
    cute::cluster_sync();
  } else {
    cutlass::arch::warpgroup_reg_alloc<240>();
    multiply_as(shared, visited, role - 1);
    cute::cluster_sync();
  }
}

template <typename Epilogue>
__global__ void __launch_bounds__(kProductThreads, 1)
    multiply_with_epilogue(const __grid_constant__ Products<1> products,
                           const __grid_constant__ Epilogue epilogue) {
  run_block(products, [&](SharedMemory& shared, int visited, int group) {
    multiply_tiles(products, shared, visited, group, epilogue);
  });
}

template <typename First, typename Second>
__global__ void __launch_bounds__(kProductThreads, 1)
    multiply_both_with_epilogues(const __grid_constant__ Products<2> products,
                                 const __grid_constant__ First first,
                                 const __grid_constant__ Second second) {
  run_block(products, [&](SharedMemory& shared, int visited, int group) {
    if (group == 0) {
      multiply_tiles(products, shared, visited, 0, first);
    } else {
      multiply_tiles(products, shared, visited, 1, second);
    }
  });
}

template <size_t kCount>
inline constexpr BlockShape kProductBlock{
    kProductThreads, sizeof(SharedMemory) - (kCount - 1) * sizeof(SharedMemory::Staging),
    kClusterBlocks};

inline Operands describe(const AlignedMatrix& left, const AlignedMatrix& right,
                         const Schedule& schedule) {
  return {tensor_map(left, schedule.is_stacked ? kTileRows : kTileRows / 2),
          tensor_map(right, schedule.is_stacked ? kTileColumns / 2 : kTileColumns),
          narrow(ceil_div(left.columns, kBoxColumns))};
}

template <size_t kCount, typename... Epilogues>
int64_t count_blocks(void (*kernel)(Products<kCount>, Epilogues...), const Schedule& schedule) {
  return kClusterBlocks * std::min(resident_clusters(kernel, kProductBlock<kCount>),
                                   int64_t{schedule.strips} * schedule.pairs_in_strip);
}

// `out` has no data if the epilogue stores no tiles.
template <typename Epilogue>
void multiply(const CudaContext& context, const AlignedMatrix& left, const AlignedMatrix& right,
              const AlignedMatrix& out, const Schedule& schedule, const Epilogue& epilogue) {
  const Products<1> products{{describe(left, right, schedule)},
                             out.data != nullptr ? tensor_map(out, kWarpRows) : CUtensorMap{},
                             schedule};
  const auto kernel = multiply_with_epilogue<Epilogue>;
  launch(context, kernel, count_blocks(kernel, schedule), kProductBlock<1>, products, epilogue);
}

}  // namespace onepass::cuda::hopper
