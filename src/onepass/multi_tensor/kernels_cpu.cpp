// Spreads the multi-tensor kernels over threads.
#include <atomic>
#include <numeric>

#include "onepass/multi_tensor/chunk_simd.h"
#include "onepass/multi_tensor/kernels.h"
#include "onepass/multi_tensor/rules.h"
#include "onepass/multi_tensor/tensor_table.h"

namespace onepass::multi_tensor {
namespace {

constexpr int64_t kChunksPerThread = 8;

// Reads the first list and writes the last, which may be the same.
template <typename Rule, typename... Lists>
void multiply(const CpuContext& context, const Rule& rule, Flag non_finite, const Lists&... lists) {
  const auto loop = with_isa(context.isa, [](auto isa) { return ChunkLoops<isa>::multiply; });
  std::atomic<bool> all_finite = true;
  for_each_table(
      [&](const auto& table) {
        context.threads.for_each(table.chunks(), kChunksPerThread, [&](int64_t index) {
          const Segment chunk = table.chunk(index);
          const float factor = rule(table.first_tensor + chunk.line);
          if (!changes_nothing<sizeof...(Lists)>(factor, non_finite) &&
              !loop(table.part(0, chunk), factor, table.part(sizeof...(Lists) - 1, chunk))) {
            all_finite = false;
          }
        });
      },
      lists...);
  if (!all_finite) {
    non_finite.raise();
  }
}

}  // namespace

void l2_norm(const CpuContext& context, ReadList tensors, const Norms<float>& norms,
             Flag non_finite) {
  const auto loop = with_isa(context.isa, [](auto isa) { return ChunkLoops<isa>::sum_of_squares; });
  auto* chunk_sums = context.scratch.array<double>(count_chunks(tensors));
  double total = 0;
  for_each_table(
      [&](const TensorTable<1>& table) {
        double* sums = chunk_sums + table.first_chunk;
        context.threads.for_each(table.chunks(), kChunksPerThread, [&](int64_t index) {
          const FlatView<void> chunk = table.part(0, table.chunk(index));
          const float sum = loop(chunk);
          sums[index] = is_finite(sum) ? sum : wide_sum_of_squares(chunk, 0, 1);
        });
        for (int tensor = 0; tensor < table.tensors; ++tensor) {
          const double sum = std::accumulate(sums + table.chunk_starts[tensor],
                                             sums + table.chunk_starts[tensor + 1], 0.0);
          if (norms.per_tensor != nullptr) {
            norms.per_tensor[table.first_tensor + tensor] = norm_from(sum);
          }
          total += sum;
        }
      },
      tensors);
  finish_total(total, norms.total, non_finite);
}

void max_norm(const CpuContext& context, ReadList tensors, float* total) {
  const auto loop =
      with_isa(context.isa, [](auto isa) { return ChunkLoops<isa>::largest_magnitude; });
  const int64_t chunks = count_chunks(tensors);
  auto* largest = context.scratch.array<LargestMagnitude>(chunks);
  for_each_table(
      [&](const TensorTable<1>& table) {
        context.threads.for_each(table.chunks(), kChunksPerThread, [&](int64_t index) {
          largest[table.first_chunk + index] = loop(table.part(0, table.chunk(index)));
        });
      },
      tensors);
  *total = std::accumulate(largest, largest + chunks, LargestMagnitude{}).value();
}

void l2_norm_backward(const CpuContext& context, ReadList tensors, const Norms<const float>& norms,
                      const Norms<const float>& grad_norms, WriteList gradients) {
  multiply(context, NormGradientRule{norms, grad_norms}, Flag{}, tensors, gradients);
}

void scale(const CpuContext& context, WriteList tensors, const Factor& factor, Flag non_finite) {
  multiply(context, ScaleRule{factor}, non_finite, tensors);
}

void scale(const CpuContext& context, ReadList sources, WriteList targets, const Factor& factor,
           Flag non_finite) {
  multiply(context, ScaleRule{factor}, non_finite, sources, targets);
}

}  // namespace onepass::multi_tensor
