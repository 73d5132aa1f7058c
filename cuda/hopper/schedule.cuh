// The order in which a product's blocks visit its tiles.
#pragma once

#include <algorithm>
#include <cstdint>

#include "hopper/tile.cuh"

namespace onepass::cuda::hopper {

inline constexpr int kBoxRowBytes = kBoxColumns * int{sizeof(BFloat16)};

// A *pair* is a cluster's two tiles, and a *strip* a row of pairs. A few
// strips at a time go across all the columns, so that their part of `left` stays in the cache.
//
// A cluster draws the next pair in that order whenever it needs one. With fixed shares the faster
// multiprocessors would run ahead, and those that read the same part of `right` would no longer
// find it in the cache.
struct Schedule {
  int rows, columns;
  bool is_stacked;  // a pair's tiles share their columns; otherwise, their rows
  int strips, pairs_in_strip, strips_together;
  // Unless null, the number of strips to visit, and then which.
  const int* chosen = nullptr;
  // How many pairs were drawn. A product leaves it at 0, for the next one with this schedule.
  unsigned* draws;

  // With two products, `depth` is the sum of theirs.
  Schedule(const CudaContext& context, int64_t left_rows, int64_t right_rows, int64_t depth)
      : rows(narrow(left_rows + int64_t{2} * kTileRows) - 2 * kTileRows),
        columns(narrow(right_rows + int64_t{2} * kTileColumns) - 2 * kTileColumns),
        draws(context.scratch.array<unsigned>(1)) {
    check(cudaMemsetAsync(draws, 0, sizeof(*draws), context.stream), "clearing a count");
    // Stacking loads less, but with few rows an empty tile at the bottom would cost more.
    constexpr int64_t kManyTiles = 32;
    constexpr int64_t kCachedBytes =
        16 << 20;  // a third of the cache, of which each half keeps a copy

    const int64_t tiles_down = ceil_div(rows, kTileRows);
    is_stacked = tiles_down % 2 == 0 || tiles_down > kManyTiles;
    strips = narrow(ceil_div(rows, strip_rows()));
    pairs_in_strip = narrow(ceil_div(columns, pair_columns()));
    narrow(int64_t{strips} * pairs_in_strip * 2);  // a pair's number is an int, with room to step
    const int64_t steps = ceil_div(depth, kBoxColumns);
    const int64_t most =
        std::max<int64_t>(kCachedBytes / (int64_t{strip_rows()} * steps * kBoxRowBytes), 4);
    strips_together = narrow(ceil_div(strips, ceil_div(strips, most)));
  }

  [[nodiscard]] __host__ __device__ int strip_rows() const {
    return is_stacked ? 2 * kTileRows : kTileRows;
  }
  [[nodiscard]] __host__ __device__ int pair_columns() const {
    return is_stacked ? kTileColumns : 2 * kTileColumns;
  }
  [[nodiscard]] __device__ int visited_strips() const {
    return chosen != nullptr ? chosen[0] : strips;
  }

  // Once for each of the `pairs` that are visited.
  [[nodiscard]] __device__ int draw(int pairs) const {
    return static_cast<int>(atomicInc(draws, pairs - 1));
  }

  // Of this block's tile, which may lie outside the product.
  [[nodiscard]] __device__ Place place(int pair, int visited) const {
    const auto divide = [](unsigned a, unsigned b) { return static_cast<int>(a / b); };
    const int first_strip = divide(pair, strips_together * pairs_in_strip) * strips_together;
    const int within = pair - first_strip * pairs_in_strip;
    const int height = min(strips_together, visited - first_strip);
    const int across = divide(within, height);
    const int strip = first_strip + within - across * height;
    const int rank = rank_in_cluster();
    return {(chosen != nullptr ? chosen[1 + strip] : strip) * strip_rows() +
                (is_stacked ? rank * kTileRows : 0),
            across * pair_columns() + (is_stacked ? 0 : rank * kTileColumns), 0};
  }
};

}  // namespace onepass::cuda::hopper
