// The kernels of factored_rows.h, and copy_without_rounding. They go over operands, not over
// logits.
#include <algorithm>

#include "launch.cuh"
#include "onepass/losses/factored_rows.h"
#include "pack.cuh"

namespace onepass::losses {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * cuda::kWarpSize;
// A warp mostly waits for its row's factors, so many have to be at work.
constexpr int kResidentBlocks = 4;
constexpr int64_t kPerThread = 8;
constexpr int64_t kPerWarp = kPerThread * cuda::kWarpSize;

__device__ int64_t row_of_warp() { return cuda::block_index() * kWarps + cuda::warp_index(); }

// Calls `visit(column, Floats<N>{})` for this lane's share of a row, with N a whole pack or 1.
template <typename Visit>
__device__ void along_row(int64_t columns, const Visit& visit) {
  const int64_t body = columns / kPerThread * kPerThread;
#pragma unroll 1
  for (int64_t column = cuda::lane_index() * kPerThread; column < body; column += kPerWarp) {
    visit(column, cuda::Floats<kPerThread>{});
  }
  if (body + cuda::lane_index() < columns) {
    visit(body + cuda::lane_index(), cuda::Floats<1>{});
  }
}

// The dtype is chosen for each pack, which costs little beside moving it.
template <size_t kCount>
__device__ cuda::Floats<kCount> load(const Elements<const void>& from, int64_t offset) {
  cuda::Floats<kCount> values;
  with_element_type(from.dtype, [&]<typename T>(T) {
    values = cuda::load_floats<kCount>(from.as<T>() + offset);
  });
  return values;
}

template <size_t kCount>
__device__ cuda::Floats<kCount> load(const StridedView<const void, 2>& from, int64_t row,
                                     int64_t column) {
  if (from.strides[1] == 1) {
    return load<kCount>(from, row * from.strides[0] + column);
  }
  cuda::Floats<kCount> values;
#pragma unroll
  for (int index = 0; index < int{kCount}; ++index) {
    values[index] = from(row, column + index);
  }
  return values;
}

template <size_t kCount>
__device__ void store(const Elements<void>& to, int64_t offset,
                      const cuda::Floats<kCount>& values) {
  with_element_type(to.dtype,
                    [&]<typename T>(T) { cuda::store_floats(to.as<T>() + offset, values); });
}

template <size_t kCount>
__device__ void add_multiple(cuda::Floats<kCount>& sums, float factor,
                             const cuda::Floats<kCount>& values) {
#pragma unroll
  for (size_t index = 0; index < kCount; ++index) {
    sums[index] += factor * values[index];
  }
}

__global__ void __launch_bounds__(kThreads)
    seal_rows(const __grid_constant__ FactoredRows rows,
              const __grid_constant__ RowsView<void> exponentials) {
  const int64_t row = cuda::block_index() * kThreads + cuda::thread_index();
  if (row < rows.rows && !rows.is_ignored(row)) {
    if (const RowFactors factors = rows.factors(row); factors.holds_target) {
      exponentials.row<BFloat16>(row)[factors.column] = from_float<BFloat16>(factors.entry);
    }
  }
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    scale_rows(const __grid_constant__ FactoredRows rows,
               const __grid_constant__ ScaledInputs step) {
  const int64_t row = row_of_warp();
  if (row >= rows.rows) {
    return;
  }
  const bool is_kept = !rows.is_ignored(row);
  const RowFactors factors = is_kept ? rows.factors(row) : RowFactors{};
  const float upstream = is_kept ? rows.upstream(row) : 0;
  const float on_row = factors.on_rounded_row() * upstream;
  if (cuda::lane_index() == 0 && step.on_rows != nullptr) {
    step.on_rows[row] = on_row;
  }
  if (cuda::lane_index() == 0 && step.on_each != nullptr) {
    step.on_each[row] = -factors.on_each * upstream;
  }
  if (step.scaled.data == nullptr) {
    return;
  }
  const int64_t source = is_kept ? step.input.offsets[step.positions[row]] : 0;
  BFloat16* scaled = step.scaled.row<BFloat16>(row);
  along_row(step.input.columns, [&]<size_t kCount>(int64_t column, cuda::Floats<kCount> values) {
    if (is_kept) {
      add_multiple(values, on_row, load<kCount>(step.input, source + column));
    }
    cuda::store_floats(scaled + column, values);
  });
  if (const int64_t column = step.input.columns + cuda::lane_index();
      column < step.scaled.columns) {
    scaled[column] = from_float<BFloat16>(cuda::lane_index() == 0 ? on_row : 0);
  }
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    finish_rows(const __grid_constant__ FactoredRows rows,
                const __grid_constant__ InputGradient step) {
  const int64_t row = row_of_warp();
  if (row >= rows.rows) {
    return;
  }
  const int64_t position = step.positions != nullptr ? step.positions[row] : row;
  if (position < 0) {
    return;
  }
  const bool is_kept = !rows.is_ignored(row);
  const RowFactors factors = is_kept ? rows.factors(row) : RowFactors{};
  const float upstream = is_kept ? rows.upstream(row) : 0;
  const float on_row = factors.on_row * upstream;
  // A direction that all of the head's rows share cancels in the exact gradient, but is multiplied
  // by the sum of a row's rounding errors. That sum times any one of the head's rows takes it out.
  const float on_target =
      -on_row * (rows.origins[row].rounding + (factors.rounded_entry() - factors.entry));
  const int64_t hidden = step.products.columns;
  const int64_t source = step.products.offsets[row];
  const int64_t destination = step.destination.offsets[position];
  along_row(hidden, [&]<size_t kCount>(int64_t column, cuda::Floats<kCount> values) {
    if (is_kept) {
      if (step.addend != nullptr) {
        values = cuda::load_floats<kCount>(step.addend + row * hidden + column);
      }
      add_multiple(values, on_row, load<kCount>(step.products, source + column));
      add_multiple(values, on_target, load<kCount>(step.weight, factors.column, column));
      if (step.weight_sums != nullptr) {
        add_multiple(values, -factors.on_each * upstream,
                     cuda::load_floats<kCount>(step.weight_sums + column));
      }
    }
    store(step.destination, destination + column, values);
  });
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    correct_rows(const __grid_constant__ HeadTile tile, const float* rounding,
                 const __grid_constant__ RowCopy copy) {
  const int64_t row = row_of_warp();
  if (row >= copy.rows || copy.destination_row(row) < 0) {
    return;
  }
  const float scale = copy.scale != nullptr ? *copy.scale : 1;
  const float on_target = -rounding[row] * scale;
  const bool is_rounded = rounding[row] != 0;
  const int64_t target = tile.labels.target(tile.tokens[row]) - tile.first_class;
  const float* sums = copy.source.row<float>(row);
  const int64_t destination = copy.destination.offsets[copy.destination_row(row)];
  along_row(copy.source.columns, [&]<size_t kCount>(int64_t column, cuda::Floats<kCount> values) {
    add_multiple(values, scale, cuda::load_floats<kCount>(sums + column));
    if (is_rounded) {
      add_multiple(values, on_target, load<kCount>(tile.weight, target, column));
    }
    store(copy.destination, destination + column, values);
  });
}

__global__ void __launch_bounds__(kThreads)
    smooth_rows(const __grid_constant__ SmoothedGradient step) {
  const int64_t row = row_of_warp();
  if (row >= step.sums.rows) {
    return;
  }
  const float weight = step.weights != nullptr ? step.weights[row] : 1;
  const float scale = *step.scale;
  const float* sums = step.sums.row<float>(row);
  const int64_t destination = step.destination.offsets[row];
  along_row(step.sums.columns, [&]<size_t kCount>(int64_t column, cuda::Floats<kCount> values) {
    add_multiple(values, scale, cuda::load_floats<kCount>(sums + column));
    add_multiple(values, weight, cuda::load_floats<kCount>(step.on_each + column));
    store(step.destination, destination + column, values);
  });
}

// The pack has zeros after the first `count` elements.
template <typename T>
__device__ cuda::Pack<T, kPerThread> load_up_to(const T* source, int64_t count) {
  using Pack = cuda::Pack<T, kPerThread>;
  if (count >= kPerThread && cuda::is_aligned_for<Pack>(source)) {
    return *reinterpret_cast<const Pack*>(source);
  }
  cuda::Floats<kPerThread> values;
#pragma unroll
  for (int index = 0; index < kPerThread; ++index) {
    values[index] = index < count ? to_float(source[index]) : 0;
  }
  return Pack::from_floats(values);
}

// A block sums one slice of the rows, over a warp's width of columns.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    sum_slices(const __grid_constant__ RowSum step, Divider blocks_across, int64_t slice_rows,
               float* sums) {
  __shared__ std::array<std::array<cuda::Floats<kPerThread>, cuda::kWarpSize>, kWarps> per_warp;
  const auto [slice, across] = blocks_across.divide(cuda::block_index());
  const int64_t columns = step.matrix.columns;
  const int64_t first = across * kPerWarp + cuda::lane_index() * kPerThread;
  const int64_t end = std::min((slice + 1) * slice_rows, step.rows);
  cuda::Floats<kPerThread> own{};
  // A row takes three loads, each waiting for the last, so a warp has several rows on their way.
  constexpr int kBatch = 16 / sizeof(T);
  constexpr int64_t kStride = int64_t{kBatch} * kWarps;
  const auto weight_of = [&](int64_t row) {
    return step.weights != nullptr ? step.weights[row] : 1;
  };
#pragma unroll 1
  for (int64_t row = slice * slice_rows + cuda::warp_index(); row < end; row += kStride) {
    cuda::Floats<kBatch> weights;
    std::array<int64_t, kBatch> positions;
    std::array<cuda::Pack<T, kPerThread>, kBatch> packs;
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      const int64_t next = row + int64_t{index} * kWarps;
      weights[index] = next >= end ? 0 : weight_of(next);
      positions[index] = next < end && step.positions != nullptr ? step.positions[next] : next;
    }
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      packs[index] = weights[index] != 0
                         ? load_up_to(step.matrix.row<T>(positions[index]) + first, columns - first)
                         : cuda::Pack<T, kPerThread>{};
    }
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      add_multiple(own, weights[index], packs[index].to_floats());
    }
  }
  per_warp[cuda::warp_index()][cuda::lane_index()] = own;
  __syncthreads();
  static_assert(kThreads == kPerWarp);
  if (const int64_t column = across * kPerWarp + cuda::thread_index(); column < columns) {
    float total = 0;
    for (const auto& of_warp : per_warp) {
      total += of_warp[cuda::thread_index() / kPerThread][cuda::thread_index() % kPerThread];
    }
    sums[slice * columns + column] = total;
  }
}

}  // namespace

void seal_targets(const CudaContext& context, const FactoredRows& rows,
                  const RowsView<void>& exponentials) {
  cuda::launch(context, seal_rows, ceil_div(rows.rows, kThreads), {kThreads}, rows, exponentials);
}

void scale_inputs(const CudaContext& context, const FactoredRows& rows, const ScaledInputs& step) {
  cuda::launch(context, scale_rows, ceil_div(rows.rows, kWarps), {kThreads}, rows, step);
}

void finish_input_gradient(const CudaContext& context, const FactoredRows& rows,
                           const InputGradient& step) {
  cuda::launch(context, finish_rows, ceil_div(rows.rows, kWarps), {kThreads}, rows, step);
}

void copy_without_rounding(const CudaContext& context, const HeadTile& tile, const float* rounding,
                           const RowCopy& copy) {
  cuda::launch(context, correct_rows, ceil_div(copy.rows, kWarps), {kThreads}, tile, rounding,
               copy);
}

void smooth_weight_gradient(const CudaContext& context, const SmoothedGradient& step) {
  cuda::launch(context, smooth_rows, ceil_div(step.sums.rows, kWarps), {kThreads}, step);
}

// The slices' sums are the rows of a smaller matrix, which is summed in its turn.
void sum_rows(const CudaContext& context, const RowSum& step) {
  constexpr int64_t kEnoughBlocks = 2048;
  constexpr int64_t kLeastSliceRows = 128;
  const int64_t columns = step.matrix.columns;
  const int64_t across = ceil_div(columns, kPerWarp);
  const int64_t slice_rows =
      std::max(ceil_div(step.rows, ceil_div(kEnoughBlocks, across)), kLeastSliceRows);
  const int64_t slices = ceil_div(step.rows, slice_rows);
  float* sums = slices > 1 ? context.scratch.array<float>(slices * columns) : step.sums;
  with_element_type(step.matrix.dtype, [&]<typename T>(T) {
    cuda::launch(context, sum_slices<T>, slices * across, {kThreads}, step, Divider(across),
                 slice_rows, sums);
  });
  if (slices > 1) {
    RowsView<const void> parts{{sums, DType::kFloat32}, slices, columns, {}};
    static_cast<void>(parts.offsets.add_outer(slices, columns));
    sum_rows(context, {parts, slices, nullptr, nullptr, step.sums});
  }
}

}  // namespace onepass::losses
