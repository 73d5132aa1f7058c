// A program's passes on the GPU.
//
// Where a cluster of blocks can hold a row, one kernel runs all of them and reads the row once. The
// blocks swap their sums between passes. Otherwise each pass is a kernel, with a block per segment.
#include <algorithm>
#include <bit>

#include "distillation/held_segment.cuh"
#include "onepass/distillation/divergence_program.h"
#include "onepass/distillation/softmax_programs.h"
#include "sweep.cuh"

namespace onepass::losses {
namespace {

// A block that waits for its cluster moves nothing, so three should fit in a multiprocessor.
constexpr int kClusterThreads = 256;
constexpr int64_t kHeldBytes = 64 << 10;
constexpr int64_t kMaxHeldBytes = 200 << 10;
constexpr int kMaxClusterBlocks = 16;
// Memory stays busy with a later row while a cluster computes. Twice this overflows an H100's
// cache.
constexpr int64_t kBytesAhead = 12 << 20;
constexpr int64_t kGranule =
    64;  // logits, so that segments start on a cache line if their row does

constexpr int kPassThreads = 128;
constexpr int kPassBytes = 16 << 10;

// Lane 0 gets the merger of `count` sums, a power of two up to a warp's size.
template <typename Program, typename Sums>
__device__ Sums merge_lanes(const Program& program, const Sums* sums, int count) {
  Sums own = sums[cuda::lane_index() & (count - 1)];
  // A whole cluster waits for this. With the maxima known, no exponential waits for another.
  if constexpr (std::is_same_v<Sums, Softmaxes>) {
    own = program.raised_to(own, cuda::largest_in_warp(own.student.max),
                            cuda::largest_in_warp(own.teacher.max));
    return cuda::reduce_lanes(own, count);
  } else {
    return cuda::reduce_lanes(own, count, [&](Sums a, Sums b) { return program.merged(a, b); });
  }
}

// From each warp's sums to the block's, in thread 0. It may be called once for each type.
template <int kThreads, typename Program, typename Sums>
__device__ Sums merge_warps(const Program& program, const Sums& own) {
  constexpr int kWarps = kThreads / cuda::kWarpSize;
  __shared__ std::array<Sums, kWarps> per_warp;
  if (cuda::lane_index() == 0) {
    per_warp[cuda::warp_index()] = own;
  }
  __syncthreads();
  return cuda::uniform(cuda::warp_index()) == 0 ? merge_lanes(program, per_warp.data(), kWarps)
                                                : own;
}

template <int kThreads>
__device__ void clear_gradient(const RowTile& tile, Segment segment) {
  if (const int written = tile.written(segment); written > 0) {
    const int64_t first = tile.gradient.offsets[segment.line] + segment.start;
    with_element_type(tile.gradient.dtype, [&]<typename T>(T) {
      cuda::fill_with_zeros(tile.gradient.as<T>() + first, written,
                            {kThreads, cuda::thread_index()});
    });
  }
}

// One kernel for all passes

// Where a cluster's blocks meet, once, to merge their sums.
template <typename Sums>
struct Meeting {
  std::array<Sums, kMaxClusterBlocks> per_block;
  Sums merged;
  cuda::Arrival arrival;

  __device__ void open(int blocks) { arrival.open(blocks > 1 ? blocks * int{sizeof(Sums)} : 0); }

  // Every thread gets the row's sums, which the first block also stores.
  template <typename Program>
  __device__ Sums merge(const Program& program, const Sums& of_warp, int blocks, Sums* stored) {
    Sums sums = merge_warps<kClusterThreads>(program, of_warp);
    if (cuda::uniform(cuda::warp_index()) == 0) {
      if (blocks > 1) {
        // Lanes may round their mergers differently, and every block must be sent the same.
        sums = cuda::from_first_lane(sums);
        if (cuda::lane_index() < blocks) {
          arrival.send(cuda::lane_index(), &per_block[cuda::rank_in_cluster()], sums);
        }
        arrival.wait();
        sums = merge_lanes(program, per_block.data(), blocks);
      }
      if (cuda::lane_index() == 0) {
        merged = sums;
        if (cuda::rank_in_cluster() == 0) {
          *stored = sums;
        }
      }
    }
    __syncthreads();
    return merged;
  }

  // The same where no thread needs the sums, so that only the first block waits for the others.
  template <typename Program>
  __device__ void report(const Program& program, const Sums& of_warp, int blocks, Sums* stored) {
    Sums sums = merge_warps<kClusterThreads>(program, of_warp);
    if (cuda::uniform(cuda::warp_index()) != 0) {
      return;
    }
    if (blocks > 1 && cuda::lane_index() == 0) {
      arrival.send(0, &per_block[cuda::rank_in_cluster()], sums);
    }
    if (cuda::rank_in_cluster() == 0) {
      if (blocks > 1) {
        arrival.wait();
        sums = merge_lanes(program, per_block.data(), blocks);
      }
      if (cuda::lane_index() == 0) {
        *stored = sums;
      }
    }
  }
};

// `length` is that of each block's segment, but for the last ones, which may be short or empty.
template <typename Program>
__device__ void run_held_row(const Program& program, int blocks, int length, int rows_ahead) {
  __shared__ Meeting<typename Program::First> first_meeting;
  __shared__ Meeting<typename Program::Second> second_meeting;
  const RowTile& tile = program.tile;
  const int columns = static_cast<int>(tile.student.columns);  // as they fit in shared memory
  const int start = std::min(cuda::rank_in_cluster() * length, columns);
  const Segment segment{cuda::cluster_index(), start, std::min(columns - start, length)};
  const int64_t row = tile.row(segment);
  if (tile.is_dropped(row)) {
    clear_gradient<kClusterThreads>(tile, segment);
    if (cuda::rank_in_cluster() == 0 && cuda::thread_index() == 0) {
      program.first[row] = {};
      if constexpr (kHasSecond<Program>) {
        program.second[row] = {};
      }
    }
    return;
  }
  if (cuda::thread_index() == cuda::kWarpSize) {  // the first warp starts the transfers
    first_meeting.open(blocks);
    if constexpr (kHasSecond<Program>) {
      second_meeting.open(blocks);
    }
  }
  __syncwarp();
  cuda::announce_to_cluster();
  const HeldSegment<Program::kSides, kClusterThreads> share(tile, segment, length);
  if (const int64_t line = segment.line + rows_ahead; cuda::thread_index() == kClusterThreads - 1 &&
                                                      line < tile.student.rows &&
                                                      !tile.is_dropped(row + rows_ahead)) {
    share.prefetch(line);
  }
  cuda::wait_for_cluster();

  const auto first =
      first_meeting.merge(program, program.find_first(share), blocks, &program.first[row]);
  typename Program::Second second{};
  if constexpr (kHasSecond<Program>) {
    const bool writes_early = program.needs_no_second_for_gradient(first);
    second = writes_early ? program.find_second_and_write_gradient(share, first)
                          : program.find_second(share, first);
    if (writes_early || tile.gradient.columns == 0) {
      second_meeting.report(program, second, blocks, &program.second[row]);
      return;
    }
    second = second_meeting.merge(program, second, blocks, &program.second[row]);
  }
  if (tile.written(segment) > 0) {
    program.write_gradient(share, first, second);
  }
}

template <typename Program>
__global__ void __launch_bounds__(kClusterThreads, 3)
    run_held_rows([[maybe_unused]] const __grid_constant__ Program program,
                  [[maybe_unused]] int blocks, [[maybe_unused]] int length,
                  [[maybe_unused]] int rows_ahead) {
#if ONEPASS_HAS_CLUSTERS
  run_held_row(program, blocks, length, rows_ahead);
#endif
}

template <typename Program>
bool try_in_one_read(const CudaContext& context, const Program& program) {
  constexpr int64_t kClassBytes = Program::kSides * sizeof(float);
  const RowsView<const void>& logits = program.tile.student;
  const auto wanted = std::bit_ceil<uint64_t>(ceil_div(logits.columns * kClassBytes, kHeldBytes));
  const int blocks = static_cast<int>(std::min<uint64_t>(wanted, kMaxClusterBlocks));
  const int64_t length = ceil_div(logits.columns, blocks * kGranule) * kGranule;
  if (length * kClassBytes > kMaxHeldBytes) {
    return false;
  }
  const cuda::BlockShape block{kClusterThreads, narrow(length * kClassBytes), blocks};
  if (!cuda::can_run_cluster(run_held_rows<Program>, block)) {
    return false;
  }
  cuda::launch(context, run_held_rows<Program>, logits.rows * blocks, block, program, blocks,
               narrow(length),
               narrow(kBytesAhead / std::max<int64_t>(logits.columns * kClassBytes, 1)));
  return true;
}

// A kernel for each pass

template <typename Program>
constexpr int kPassLogits = kPassBytes / (Program::kSides * int{sizeof(float)});

template <typename Program, typename Sums>
__global__ void __launch_bounds__(kPassThreads, 8)
    sum_segments(const __grid_constant__ Program program, Segments segments, Sums* parts) {
  const Segment segment = segments[cuda::block_index()];
  const int64_t row = program.tile.row(segment);
  Sums sums{};
  if (!program.tile.is_dropped(row)) {
    const HeldSegment<Program::kSides, kPassThreads> share(program.tile, segment,
                                                           kPassLogits<Program>);
    if constexpr (std::is_same_v<Sums, typename Program::First>) {
      sums = program.find_first(share);
    } else {
      sums = program.find_second(share, typename Program::First(program.first[row]));
    }
    sums = merge_warps<kPassThreads>(program, sums);
  }
  if (cuda::thread_index() == 0) {
    parts[cuda::block_index()] = sums;
  }
}

template <typename Sums>
struct Parts {
  const Sums* sums;
  int64_t count;  // for each row
  int64_t row_stride, part_stride;
};

// A warp for each row.
template <typename Program, typename Sums>
__global__ void __launch_bounds__(cuda::kWarpSize)
    merge_parts(const __grid_constant__ Program program, Parts<Sums> parts, Sums* merged) {
  const int lane = cuda::lane_index();
  const Sums* of_row = parts.sums + cuda::block_index() * parts.row_stride;
  Sums own = lane < parts.count ? of_row[lane * parts.part_stride] : Sums{};
  for (int64_t part = lane + cuda::kWarpSize; part < parts.count; part += cuda::kWarpSize) {
    own = program.merged(own, of_row[part * parts.part_stride]);
  }
#pragma unroll 1
  for (int distance = 1; distance < cuda::kWarpSize; distance *= 2) {
    const Sums other = cuda::exchange(own, distance);
    if (lane + distance < parts.count) {
      own = program.merged(own, other);
    }
  }
  if (lane == 0) {
    merged[program.tile.first_row + cuda::block_index()] = own;
  }
}

template <typename Program>
__global__ void __launch_bounds__(kPassThreads, 8)
    write_segments(const __grid_constant__ Program program, Segments segments) {
  const Segment segment = segments[cuda::block_index()];
  if (program.tile.is_dropped(program.tile.row(segment))) {
    clear_gradient<kPassThreads>(program.tile, segment);
    return;
  }
  const HeldSegment<Program::kSides, kPassThreads> share(program.tile, segment,
                                                         kPassLogits<Program>);
  write_gradient_alone(program, share);
}

template <typename Program, typename Sums>
void sum_rows(const CudaContext& context, const Program& program, Sums* merged) {
  const RowsView<const void>& logits = program.tile.student;
  const Segments segments(logits.rows, logits.columns, kPassLogits<Program>, Segments::kUnlimited);
  Sums* parts = context.scratch.array<Sums>(segments.count());
  cuda::launch(context, sum_segments<Program, Sums>, segments.count(), {kPassThreads, kPassBytes},
               program, segments, parts);
  cuda::launch(context, merge_parts<Program, Sums>, logits.rows, {cuda::kWarpSize}, program,
               Parts<Sums>{parts, segments.per_line(), segments.per_line(), 1}, merged);
}

}  // namespace

template <typename Program>
void run_rows(const CudaContext& context, const Program& program, Pass pass) {
  if (pass == Pass::kAll && try_in_one_read(context, program)) {
    return;
  }
  const auto includes = [&](Pass one) { return pass == one || pass == Pass::kAll; };
  if (includes(Pass::kFirst)) {
    sum_rows(context, program, program.first);
  }
  if constexpr (kHasSecond<Program>) {
    if (includes(Pass::kSecond)) {
      sum_rows(context, program, program.second);
    }
  }
  if (const RowsView<void>& gradient = program.tile.gradient;
      includes(Pass::kGradient) && gradient.columns > 0) {
    const Segments segments(gradient.rows, gradient.columns, kPassLogits<Program>,
                            Segments::kUnlimited);
    cuda::launch(context, write_segments<Program>, segments.count(), {kPassThreads, kPassBytes},
                 program, segments);
  }
}

template <typename Program>
void merge_ranks(const CudaContext& context, const Program& program, Pass pass,
                 const void* gathered, int64_t ranks) {
  const int64_t rows = program.tile.student.rows;
  const auto merge_into = [&]<typename Sums>(Sums* merged) {
    cuda::launch(context, merge_parts<Program, Sums>, rows, {cuda::kWarpSize}, program,
                 Parts<Sums>{static_cast<const Sums*>(gathered), ranks, 1, rows}, merged);
  };
  if (pass == Pass::kFirst) {
    merge_into(program.first);
  } else if constexpr (kHasSecond<Program>) {
    merge_into(program.second);
  }
}

template void run_rows(const CudaContext&, const DivergenceProgram&, Pass);
template void run_rows(const CudaContext&, const SoftmaxProgram&, Pass);
template void run_rows(const CudaContext&, const StatisticsProgram&, Pass);
template void merge_ranks(const CudaContext&, const DivergenceProgram&, Pass, const void*, int64_t);
template void merge_ranks(const CudaContext&, const SoftmaxProgram&, Pass, const void*, int64_t);
template void merge_ranks(const CudaContext&, const StatisticsProgram&, Pass, const void*, int64_t);

}  // namespace onepass::losses
