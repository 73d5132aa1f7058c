// summarize_product: the product with its epilogue, and the small kernels before and after it.
#include <algorithm>
#include <bit>
#include <type_traits>

#include "hopper/rescues.cuh"
#include "losses/hopper/summary_epilogue.cuh"

namespace onepass::losses {
namespace {

using Row = SummaryRow;
using hopper::Rescues;

constexpr int kMergingWarps = 16;
constexpr int kLoadsInFlight = 9;

__global__ void __launch_bounds__(kRowThreads)
    describe_rows(const __grid_constant__ HeadTile tile, const float* target_logits, Row* rows,
                  Transforms* transforms, Rescues rescues) {
  const int64_t row = cuda::block_index() * kRowThreads + cuda::thread_index();
  if (row >= tile.rows()) {
    return;
  }
  if (row == 0) {
    *transforms = Transforms(tile.labels.numbers());
  }
  rescues.clear(row);
  if (tile.labels.is_ignored(tile.tokens[row])) {
    rows[row] = {-1, kInfinity};
    return;
  }
  const LossNumbers numbers = tile.labels.numbers();
  const float origin = tile.labels.options.softcap > 0
                           ? LogitTransform<true>(numbers)(target_logits[row]).level
                           : LogitTransform<false>(numbers)(target_logits[row]).level;
  rows[row] = {locate_target(tile, row), at_least(origin, -kLargestFinite)};
}

struct Merging {
  HeadTile tile;
  TileSums sums;
  const Transforms* transforms;
  const TargetFindings* findings;
  Row* rows;
  bool is_first;  // of the row's tiles
  RowSummary* summaries;
  RowOrigin* origins;  // or null
  Rescues rescues;
  bool* is_rescued;  // for each row
};

// From the origin, as the tiles' are.
struct RowSums {
  float max = -kLargestFinite, max_before = -kInfinity;
  float exp_sum = 0, exp_moment = 0, weighted_sum = 0, weight_sum = 0, rounding = 0;

  __device__ friend RowSums operator+(const RowSums& a, const RowSums& b) {
    return {at_least(a.max, b.max),          at_least(a.max_before, b.max_before),
            a.exp_sum + b.exp_sum,           a.exp_moment + b.exp_moment,
            a.weighted_sum + b.weighted_sum, a.weight_sum + b.weight_sum,
            a.rounding + b.rounding};
  }
};

// What storing the exponential of that level added to it.
__device__ float rounding_of(float level, float origin, const Transforms& transforms) {
  const float value = fast_exp2((level - origin) * transforms.rate - kHeadroom) *
                      slope_at(level, transforms.inverse_cap);
  return to_float(from_float<BFloat16>(value)) - value;
}

// Of every kMergingWarps-th tile, from this warp's.
__device__ RowSums sum_share(const Merging& work, int row) {
  const TileSums& sums = work.sums;
  const Row own = work.rows[row];
  const Transforms transforms = *work.transforms;
  const auto columns = static_cast<int>(work.tile.classes());
  const auto tiles = static_cast<int>(ceil_div(columns, hopper::kTileColumns));
  const auto add = [&](const float* per_tile) {
    return per_tile == nullptr ? 0
                               : cuda::sum_terms<kLoadsInFlight, float>(
                                     cuda::warp_index(), tiles, kMergingWarps, [&](int64_t tile) {
                                       return per_tile[sums.index(static_cast<int>(tile), row)];
                                     });
  };
  RowSums found;
  for (int first = cuda::warp_index(); first < tiles; first += kLoadsInFlight * kMergingWarps) {
    cuda::Floats<kLoadsInFlight> maxima;
#pragma unroll
    for (int index = 0; index < kLoadsInFlight; ++index) {
      const int tile = first + index * kMergingWarps;
      maxima[index] = tile < tiles ? sums.max[sums.index(tile, row)] : -kLargestFinite;
      found.exp_sum += tile < tiles ? sums.exp_sum[sums.index(tile, row)] : 0;
    }
#pragma unroll
    for (int index = 0; index < kLoadsInFlight; ++index) {
      const int64_t end = int64_t{first + index * kMergingWarps + 1} * hopper::kTileColumns;
      found.max = at_least(found.max, maxima[index]);
      found.max_before = own.target >= end || own.target == columns ? found.max : found.max_before;
      // Only large entries have errors that matter, so each tile's largest stands for all of it.
      found.rounding +=
          maxima[index] > -kLargestFinite ? rounding_of(maxima[index], own.origin, transforms) : 0;
    }
  }
  found.exp_moment = add(sums.exp_moment);
  found.weighted_sum = add(sums.weighted_sum);
  found.weight_sum = add(sums.weight_sum);
  return found;
}

__device__ bool holds_target(const Merging& work, int row) {
  return work.rows[row].target >= 0 && work.rows[row].target < work.tile.classes();
}

// `peak` is the maximum's power from the origin.
__device__ RowSummary summary_of(const Merging& work, int row, const RowSums& sums, float peak) {
  const float shift = kHeadroom - peak;
  const float factor = exp2f(shift);
  const float weight_sum =
      work.sums.weight_sum != nullptr ? sums.weight_sum : static_cast<float>(work.tile.classes());
  RowSummary summary{.max = sums.max,
                     .exp_sum = sums.exp_sum * factor,
                     .weighted_sum = work.sums.weighted_sum != nullptr
                                         ? sums.weighted_sum + weight_sum * shift
                                         : 0,
                     .weight_sum = weight_sum,
                     .target_logit = 0,
                     .exp_moment = (sums.exp_moment + sums.exp_sum * shift) * factor,
                     .max_before_target = sums.max_before,
                     .max_through_target = sums.max_before};
  if (holds_target(work, row)) {
    const TargetFindings found = work.findings[row];
    summary.target_logit = found.level;
    summary.max_before_target = at_least(sums.max_before, found.max_before);
    summary.max_through_target = at_least(summary.max_before_target, found.level);
  }
  return summary;
}

// A lane takes a row, so that loads are adjacent, and the warps share out its tiles. The first time
// it finishes a row or asks for its rescue; the second time it finishes the rescued ones.
__global__ void __launch_bounds__(kMergingWarps* cuda::kWarpSize)
    merge_tiles(const __grid_constant__ Merging work, bool is_second_time) {
  __shared__
      std::array<std::array<uint32_t, sizeof(RowSums) / 4>, size_t{kMergingWarps} * cuda::kWarpSize>
          shares;
  const int row = static_cast<int>(cuda::block_index()) * cuda::kWarpSize + cuda::lane_index();
  const bool is_wanted = row < work.sums.rows && (!is_second_time || work.is_rescued[row]);
  if (is_wanted) {
    shares[cuda::thread_index()] =
        std::bit_cast<decltype(shares)::value_type>(sum_share(work, row));
  }
  __syncthreads();
  if (cuda::warp_index() > 0 || !is_wanted) {
    return;
  }
  RowSums sums;
  for (int warp = 0; warp < kMergingWarps; ++warp) {
    sums = sums + std::bit_cast<RowSums>(shares[warp * cuda::kWarpSize + cuda::lane_index()]);
  }
  sums.max = holds_target(work, row) ? at_least(sums.max, work.findings[row].level) : sums.max;
  const Labels& labels = work.tile.labels;
  const int64_t token = work.tile.tokens[row];
  const bool is_kept = !labels.is_ignored(token);
  const float rate = rate_of(labels.numbers());
  const float origin = work.rows[row].origin;
  const float peak = (sums.max - origin) * rate;
  work.is_rescued[row] = is_kept && !is_second_time && (peak < kLeastPeak || peak > kMostPeak);
  if (work.is_rescued[row]) {
    work.rows[row].origin = sums.max;
    work.rescues.add(row);
    return;
  }
  if (is_kept) {
    const RowSummary summary = summary_of(work, row, sums, peak);
    work.summaries[token] = work.is_first ? summary : merge(work.summaries[token], summary, rate);
  }
  if (work.origins != nullptr) {
    work.origins[row] = is_kept ? RowOrigin{origin, sums.rounding} : RowOrigin{};
  }
}

void multiply(const CudaContext& context, const HeadTile& tile, const cuda::AlignedMatrix& out,
              const hopper::Schedule& schedule, const SummaryWork& work) {
  const auto with_flag = [](bool flag, const auto& next) {
    flag ? next(std::true_type{}) : next(std::false_type{});
  };
  with_flag(out.data != nullptr, [&]<typename Stores>(Stores) {
    with_flag(work.columns.is_capped, [&]<typename Capped>(Capped) {
      const auto with = [&]<bool kSmooths, bool kDetailed> {
        hopper::multiply(context, cuda::aligned(tile.input), cuda::aligned(tile.weight), out,
                         schedule,
                         SummaryEpilogue<Stores::value, Capped::value, kSmooths, kDetailed>{work});
      };
      // Entropies share a kernel with smoothing, to keep the kernels few.
      if (work.columns.is_detailed) {
        with.template operator()<true, true>();
      } else if (work.columns.may_smooth) {
        with.template operator()<true, false>();
      } else {
        with.template operator()<false, false>();
      }
    });
  });
}

// Calls `visit(pointer)` for each of the sums that the options need.
template <typename Visit>
void for_each_needed(TileSums& sums, const Columns& columns, const Visit& visit) {
  visit(sums.max);
  visit(sums.exp_sum);
  if (columns.is_detailed) {
    visit(sums.exp_moment);
  }
  if (columns.may_smooth || columns.is_detailed) {
    visit(sums.weighted_sum);
  }
  if (columns.weights != nullptr) {
    visit(sums.weight_sum);
  }
}

HeadTile rows_of(HeadTile tile, int64_t first, int64_t count) {
  tile.input.data = tile.input.as<BFloat16>() + first * tile.input.strides[0];
  tile.input.sizes[0] = count;
  tile.tokens += first;
  return tile;
}

}  // namespace

bool can_fuse_head(int device) {
  // torch.compile's fake tensors can name a GPU that this machine lacks.
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess || device >= devices) {
    static_cast<void>(cudaGetLastError());
    return false;
  }
  int major = 0;
  cuda::check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device),
              "querying the GPU");
  return major == 9;
}

void summarize_product(const CudaContext& context, const HeadTile& tile, bool is_first,
                       RowSummary* summaries, const Exponentials& stored,
                       int64_t max_scratch_bytes) {
  const Columns columns(context, tile);
  const bool stores = stored.origins != nullptr;
  const int64_t tiles = ceil_div(tile.classes(), hopper::kTileColumns);
  TileSums sums;
  int64_t row_bytes = sizeof(Row) + sizeof(TargetFindings);
  for_each_needed(sums, columns, [&](float*) { row_bytes += tiles * int64_t{sizeof(float)}; });
  constexpr int64_t kGranule = int64_t{2} * hopper::kTileRows;
  const int64_t granules = ceil_div(tile.rows(), kGranule);
  const int64_t batches =
      ceil_div(granules, std::max<int64_t>(max_scratch_bytes / row_bytes / kGranule, 1));
  const int64_t batch_rows = std::min(ceil_div(granules, batches) * kGranule, tile.rows());

  for_each_needed(sums, columns, [&](float*& values) {
    values = context.scratch.array<float>(tiles * batch_rows);
  });
  auto* rows = context.scratch.array<Row>(batch_rows);
  auto* findings = context.scratch.array<TargetFindings>(batch_rows);
  auto* is_rescued = context.scratch.array<bool>(batch_rows);
  auto* target_logits = context.scratch.array<float>(tile.rows());
  find_target_logits(context, tile, target_logits);

  for (int64_t first = 0; first < tile.rows(); first += batch_rows) {
    const HeadTile batch = rows_of(tile, first, std::min(batch_rows, tile.rows() - first));
    hopper::Schedule schedule(context, batch.rows(), tile.classes(), tile.input.sizes[1]);
    const Rescues rescues(context, schedule);
    cuda::AlignedMatrix out{};
    if (stores) {
      out = {stored.values.row<BFloat16>(first), batch.rows(), tile.classes(),
             stored.values.offsets[1]};
    }
    sums.rows = schedule.rows;
    cuda::launch(context, describe_rows, ceil_div(batch.rows(), kRowThreads), {kRowThreads}, batch,
                 target_logits + first, rows, columns.transforms, rescues);
    const Merging merging{
        batch,   sums,      columns.transforms, findings,
        rows,    is_first,  summaries,          stores ? stored.origins + first : nullptr,
        rescues, is_rescued};
    for (const bool is_rescue : {false, true}) {
      schedule.chosen = is_rescue ? rescues.chosen : nullptr;
      multiply(context, batch, out, schedule, {columns, rows, sums, findings});
      cuda::launch(context, merge_tiles, ceil_div(batch.rows(), cuda::kWarpSize),
                   {kMergingWarps * cuda::kWarpSize}, merging, is_rescue);
    }
  }
}

}  // namespace onepass::losses
