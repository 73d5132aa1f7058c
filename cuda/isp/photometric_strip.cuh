// One block's work on the photometric loss: it walks down a strip of an image, eight rows a step.
//
// The work is four blurs, and bound by arithmetic. In the two vertical ones a thread owns a column
// of one channel and keeps the rows that it still needs in registers. In the two horizontal ones it
// owns eight neighbours in a row. Shared memory turns one arrangement into the other, twice a step.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "isp/column_access.cuh"
#include "launch.cuh"
#include "onepass/isp/mask_survey.h"
#include "onepass/isp/photometric.h"
#include "onepass/isp/photometric_math.h"
#include "reduce.cuh"

namespace onepass::isp::strip {

inline constexpr int kStep = 8;  // rows in a step, and columns in a run
inline constexpr int kColumns = 128;
inline constexpr int kThreads = 3 * kColumns;
inline constexpr int kRuns = kColumns / kStep;
// A sample's gradient depends on samples this far away.
inline constexpr int kHalo = 2 * kWindowReach;
inline constexpr int kOwnColumns = kColumns - 2 * kHalo;

// Rows or columns, counted from the tile's first.
struct Range {
  int begin, end;

  // The part of [begin, end) that is near a tile which starts at `origin`.
  __device__ static Range near(int64_t origin, int64_t begin, int64_t end) {
    constexpr int64_t kFar = 1 << 20;
    return {static_cast<int>(std::max(begin - origin, -kFar)),
            static_cast<int>(std::min(end - origin, +kFar))};
  }

  [[nodiscard]] __device__ bool contains(int index) const { return begin <= index && index < end; }

  // Which of the sixteen from `first` on it contains.
  [[nodiscard]] __device__ Bits bits_from(int first) const {
    const auto below = [&](int bound) { return (1U << min(max(bound - first, 0), 16)) - 1; };
    return below(end) & ~below(begin);
  }
};

// Rows or columns of one tile: those in the image, those that centre a window, and its own.
struct Extent {
  Range inside, centres, own;

  __device__ Extent(int64_t origin, int length, int64_t size, int margin)
      : inside(Range::near(origin, 0, size)),
        centres(Range::near(origin, margin, size - margin)),
        own{0, min(length, inside.end)} {}
};

// A step's rows of the thread's channel in shared memory, four floats to a sample.
class Exchange {
  // A spare cell after each run keeps both arrangements free of bank conflicts. The outermost runs
  // read past their row, into a gap, for windows that nothing uses.
  static constexpr int kRunCells = kStep + 1;
  static constexpr int kGap = kWindowReach + 1;
  static constexpr int kRowCells = kRuns * kRunCells + kGap;

 public:
  static constexpr int kBytes = (kGap + 3 * kStep * kRowCells) * sizeof(float4);

  __device__ static int channel() { return cuda::thread_index() / kColumns; }
  __device__ static int column() { return cuda::thread_index() % kColumns; }
  // Half a warp shares a row.
  __device__ static int run() { return column() % kRuns; }
  __device__ static int run_row() { return column() / kRuns; }

  // Of the thread's column.
  __device__ static float4& at_row(int row) { return cells(row)[column() + column() / kStep]; }

  // Counted from the start of the thread's run.
  __device__ static float4& at_column(int column) {
    const int runs_away = (column + kStep) / kStep - 1;
    return cells(run_row())[run() * kRunCells + column + runs_away];
  }

  // Each channel has its own barrier, so that one can compute while another waits on its loads.
  __device__ static void wait() {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + channel()), "n"(kColumns) : "memory");
  }

 private:
  __device__ static float4* cells(int row) {
    extern __shared__ float4 exchange_cells[];
    return &exchange_cells[kGap + (channel() * kStep + row) * kRowCells];
  }
};

// Adds input `index` to each of the blurred values that it reaches; `sums[0]` starts at input 0.
// Taking the inputs one by one keeps only the sums in registers.
template <size_t kMaps, size_t kCount>
__device__ void spread(const std::array<float, kMaps>& input, int index,
                       std::array<std::array<float, kMaps>, kCount>& sums) {
#pragma unroll
  for (int out = 0; out < int{kCount}; ++out) {
    const int tap = index - out;
#pragma unroll
    for (size_t map = 0; map < kMaps; ++map) {
      if (tap == 0) {
        sums[out][map] = window_weight(0) * input[map];
      } else if (tap > 0 && tap < kWindowSide) {
        sums[out][map] = fmaf(window_weight(tap), input[map], sums[out][map]);
      }
    }
  }
}

struct Place {
  int64_t image, row, column;  // of the tile's first own pixel
  int rows;
};

using History = std::array<SamplePair<float>, kHalo + kStep>;

__device__ inline void blur_moments_down(const History& history) {
  std::array<Moments<float>, kStep> sums;
#pragma unroll
  for (int row = 0; row < kHalo + kStep; ++row) {
    spread(moments_of(history[row]), row, sums);
    if (row >= kHalo) {
      Exchange::at_row(row - kHalo) = std::bit_cast<float4>(sums[row - kHalo]);
    }
  }
}

// Those of the windows of the thread's run, which starts at `first`.
__device__ inline std::array<float, kStep> load_boosts(const float* first, Bits existing) {
  std::array<float, kStep> boosts;
#pragma unroll
  for (int column = 0; column < kStep; ++column) {
    boosts[column] = has(existing, column) ? __ldg(first + column) : 0.0F;
  }
  return boosts;
}

// Returns the sum of 1 - SSIM over the `counted` windows of the thread's run.
__device__ inline float score_windows(Bits existing, Bits counted, float scale, bool is_masked,
                                      const std::array<float, kStep>& boosts,
                                      std::array<Pull<float>, kStep>& pulls) {
  std::array<Moments<float>, kStep> means;
#pragma unroll
  for (int index = 0; index < kHalo + kStep; ++index) {
    const float4 cell = Exchange::at_column(index - kWindowReach);
    spread(Moments<float>{cell.x, cell.y, cell.z, cell.w}, index, means);
  }
  float sum = 0;
#pragma unroll
  for (int column = 0; column < kStep; ++column) {
    float own_scale = has(existing, column) ? scale : 0.0F;
    if (is_masked) {
      // Never fused with what follows, so that the kernels for all formats round alike.
      own_scale = __fmul_rn(scale, boosts[column]);
#pragma unroll
      for (float& mean : means[column]) {
        mean = __fmul_rn(mean, boosts[column]);
      }
    }
    const Window<float> window(means[column], own_scale);
    pulls[column] = window.pull;
    if (has(counted, column)) {
      sum += window.dissimilarity;
    }
  }
  return sum;
}

// The neighbouring runs are in the neighbouring lanes, so this needs no barrier.
__device__ inline void blur_pulls_across(const std::array<Pull<float>, kStep>& pulls) {
  std::array<Pull<float>, kStep> sums;
#pragma unroll
  for (int index = 0; index < kHalo + kStep; ++index) {
    const int column = index - kWindowReach;
    Pull<float> pull = pulls[(column + kStep) % kStep];
#pragma unroll
    for (float& value : pull) {
      if (column < 0) {
        value = __shfl_up_sync(cuda::kWholeWarp, value, 1, kRuns);
      } else if (column >= kStep) {
        value = __shfl_down_sync(cuda::kWholeWarp, value, 1, kRuns);
      }
    }
    spread(pull, index, sums);
  }
  __syncwarp();  // the neighbours have read the cells that these replace
#pragma unroll
  for (int column = 0; column < kStep; ++column) {
    Exchange::at_column(column) = {sums[column][0], sums[column][1], sums[column][2], 0};
  }
}

// The first kHalo of `sums` come in half done. The first kStep leave complete.
__device__ inline void blur_pulls_down(std::array<Pull<float>, kHalo + kStep>& sums) {
#pragma unroll
  for (int row = 0; row < kStep; ++row) {
    const float4 cell = Exchange::at_row(row);
    spread(Pull<float>{cell.x, cell.y, cell.z}, row + kHalo, sums);
  }
}

// Writes the gradients of the step's oldest rows, and returns their sum for L1.
template <bool kWithGradient>
__device__ float finish_samples(const History& history,
                                const std::array<Pull<float>, kHalo + kStep>& pulls, float l1_scale,
                                Bits own, Bits left_out, Column<char>& out) {
  std::array<float, kStep> slopes;
#pragma unroll
  for (int row = 0; row < kStep; ++row) {
    slopes[row] = sample_gradient(history[row], pulls[row], l1_scale);
  }
  if (left_out != 0) {
#pragma unroll
    for (int row = 0; row < kStep; ++row) {
      slopes[row] = has(left_out, row) ? 0.0F : slopes[row];
    }
  }
  float sum = 0;
  out.advance<kStep>(
      own,
      [&](int row, char* address) {
        sum += fabsf(history[row].difference);
        if constexpr (kWithGradient) {
          __builtin_assume(__isGlobal(address));
          *reinterpret_cast<float*>(address) = slopes[row];
        }
      },
      [](int) {});
  return sum;
}

template <typename Row>
__device__ void move_up_a_step(std::array<Row, kHalo + kStep>& rows) {
#pragma unroll
  for (int row = 0; row < kHalo; ++row) {
    rows[row] = rows[row + kStep];
  }
}

// Returns the thread's sums. The scales are the loss's slopes by one term of each.
template <typename Formats, bool kWithGradient>
__device__ LossShare walk(const PhotometricInputs& inputs, const WindowBoosts& boosts,
                          const Place& place, float l1_scale, float window_scale, float* gradient) {
  const Extent rows(place.row, place.rows, inputs.height, inputs.margin());
  const Extent columns(place.column, kOwnColumns, inputs.width, inputs.margin());
  const int column = Exchange::column() - kHalo;
  const SamplePlace top{place.image, place.row - kHalo, place.column + column, Exchange::channel(),
                        !columns.inside.contains(column)};
  const bool is_own_column = columns.own.contains(column);
  const int run_start = Exchange::run() * kStep - kHalo;
  const Bits run_centres = columns.centres.bits_from(run_start);
  const Bits run_own = columns.own.bits_from(run_start);
  const Range rows_read{rows.inside.begin, min(rows.inside.end, rows.own.end + kHalo)};

  PairReader<Formats> reader(inputs, top);
  Pending<kHalo> above{};
  Pending<kStep> pending{};
  reader.load(rows_read.bits_from(-kHalo), above);
  reader.load(rows_read.bits_from(0), pending);
  History history;
  Bits left_out = reader.convert(above, history.data());
  std::array<Pull<float>, kHalo + kStep> pulls_down{};
  const int64_t row_length = 3 * inputs.width;
  float* top_gradient =
      gradient + (top.image * inputs.height + top.row) * row_length + 3 * top.column + top.channel;
  Column<char> out(reinterpret_cast<char*>(top_gradient), row_length * int64_t{sizeof(float)});

  LossShare sums{};
  // A step reads the rows from `first`. Its windows lag five rows behind, and its gradients ten.
#pragma unroll 1
  for (int first = 0; first < rows.own.end + kHalo; first += kStep) {
    left_out |= reader.convert(pending, &history[kHalo]) << kHalo;
    blur_moments_down(history);
    Exchange::wait();

    // As early as there are registers to receive it.
    const auto load_next = [&] { reader.load(rows_read.bits_from(first + kStep), pending); };
    if constexpr (!kWithGradient) {
      load_next();
    }
    const int centre = first - kWindowReach + Exchange::run_row();
    const Bits existing = rows.centres.contains(centre) ? run_centres : 0U;
    const Bits counted = rows.own.contains(centre) ? existing & run_own : 0U;
    const bool is_masked = Formats::has_mask(inputs);
    std::array<float, kStep> run_boosts{};
    if (is_masked) {
      run_boosts = load_boosts(
          boosts.row(place.image, place.row + centre) + place.column + run_start, existing);
    }
    std::array<Pull<float>, kStep> pulls;
    sums.dissimilarity +=
        score_windows(existing, counted, 2 * window_scale, is_masked, run_boosts, pulls);
    if constexpr (kWithGradient) {
      blur_pulls_across(pulls);
      load_next();
    }
    Exchange::wait();

    if constexpr (kWithGradient) {
      blur_pulls_down(pulls_down);
    }
    if (is_own_column) {
      sums.l1 += finish_samples<kWithGradient>(history, pulls_down, l1_scale,
                                               rows.own.bits_from(first - kHalo), left_out, out);
    }
    move_up_a_step(history);
    move_up_a_step(pulls_down);
    left_out >>= kStep;
  }
  return sums;
}

}  // namespace onepass::isp::strip
