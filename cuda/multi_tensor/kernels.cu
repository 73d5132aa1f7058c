// The multi-tensor kernels on the GPU. A block takes one chunk of one tensor and picks the element
// type for itself, so a list of mixed dtypes is still one launch.
#include <cmath>
#include <type_traits>

#include "launch.cuh"
#include "onepass/multi_tensor/kernels.h"
#include "onepass/multi_tensor/rules.h"
#include "onepass/multi_tensor/tensor_table.h"
#include "reduce.cuh"
#include "sweep.cuh"

namespace onepass::multi_tensor {
namespace {

using cuda::Floats;

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 4;
constexpr int kSumThreads = 1024;

__device__ cuda::Team whole_block() { return {kThreads, cuda::thread_index()}; }

__global__ void __launch_bounds__(kThreads)
    sum_chunk_squares(const __grid_constant__ TensorTable<1> table, double* chunk_sums) {
  const int64_t index = cuda::block_index();
  const Segment chunk = table.chunk(index);
  const FlatView<void> part = table.part(0, chunk);
  float sum = 0;
  with_element_type(part.dtype, [&]<typename T>(T) {
    cuda::sweep<kLoadsInFlight, T>(part.as<T>(), part.as<T>(), chunk.length, whole_block(),
                                   [&](int, const auto& values) {
#pragma unroll
                                     for (const float value : values) {
                                       sum += value * value;
                                     }
                                   });
  });
  double wide_sum = sum;
  // The slow sum deals the elements out differently, so all threads take it or none.
  if (__syncthreads_or(static_cast<int>(!is_finite(sum))) != 0) {
    wide_sum = wide_sum_of_squares(part, cuda::thread_index(), kThreads);
  }
  wide_sum = cuda::reduce_block<kThreads>(wide_sum);
  if (cuda::thread_index() == 0) {
    chunk_sums[table.first_chunk + index] = wide_sum;
  }
}

__global__ void __launch_bounds__(kSumThreads)
    finish_tensor_norms(const __grid_constant__ TensorTable<1> table, const double* chunk_sums,
                        double* tensor_sums, float* norms) {
  const int64_t tensor = cuda::block_index();
  const int64_t start = table.chunk_starts[tensor];
  const double sum = cuda::sum_array<kSumThreads>(chunk_sums + table.first_chunk + start,
                                                  table.chunk_starts[tensor + 1] - start);
  if (cuda::thread_index() == 0) {
    tensor_sums[table.first_tensor + tensor] = sum;
    norms[table.first_tensor + tensor] = norm_from(sum);
  }
}

__global__ void __launch_bounds__(kSumThreads)
    finish_total_norm(const double* sums, int64_t count, float* total, Flag non_finite) {
  const double sum = cuda::sum_array<kSumThreads>(sums, count);
  if (cuda::thread_index() == 0) {
    finish_total(sum, total, non_finite);
  }
}

__global__ void __launch_bounds__(kThreads)
    find_chunk_maxima(const __grid_constant__ TensorTable<1> table, LargestMagnitude* maxima) {
  const int64_t index = cuda::block_index();
  const Segment chunk = table.chunk(index);
  const FlatView<void> part = table.part(0, chunk);
  LargestMagnitude largest{};
  with_element_type(part.dtype, [&]<typename T>(T) {
    cuda::sweep<kLoadsInFlight, T>(part.as<T>(), part.as<T>(), chunk.length, whole_block(),
                                   [&](int, const auto& values) {
#pragma unroll
                                     for (const float value : values) {
                                       largest = largest + LargestMagnitude::of(value);
                                     }
                                   });
  });
  largest = cuda::reduce_block<kThreads>(largest);
  if (cuda::thread_index() == 0) {
    maxima[table.first_chunk + index] = largest;
  }
}

__global__ void __launch_bounds__(kSumThreads)
    finish_max_norm(const LargestMagnitude* maxima, int64_t count, float* total) {
  const LargestMagnitude largest = cuda::sum_array<kSumThreads>(maxima, count);
  if (cuda::thread_index() == 0) {
    *total = largest.value();
  }
}

// Returns whether this thread's results are finite.
template <typename In, typename Out>
__device__ bool multiply_elements(const In* source, float factor, Out* target, int length) {
  constexpr bool kIsOneType = std::is_same_v<In, Out>;
  bool all_finite = true;
  const In* anchor = kIsOneType ? reinterpret_cast<const In*>(target) : source;
  cuda::sweep<kLoadsInFlight, In>(source, anchor, length, whole_block(),
                                  [&](int offset, auto values) {
#pragma unroll
                                    for (float& value : values) {
                                      value *= factor;
                                      all_finite &= stays_finite<Out>(fabsf(value));
                                    }
                                    if constexpr (kIsOneType) {
                                      cuda::store_pack(target + offset, values);
                                    } else {
                                      cuda::store_floats(target + offset, values);
                                    }
                                  });
  return all_finite;
}

// Reads the first list and writes the last, which may be the same.
template <int kLists, typename Rule>
__global__ void __launch_bounds__(kThreads)
    multiply_chunks(const __grid_constant__ TensorTable<kLists> table, Rule rule, Flag non_finite) {
  const int64_t index = cuda::block_index();
  const Segment chunk = table.chunk(index);
  const FlatView<void> in = table.part(0, chunk);
  const FlatView<void> out = table.part(kLists - 1, chunk);
  const float factor = rule(table.first_tensor + chunk.line);
  if (changes_nothing<kLists>(factor, non_finite)) {
    return;
  }
  const bool all_finite = with_element_type(in.dtype, [&]<typename In>(In) {
    const auto into = [&]<typename Out>(Out) {
      return multiply_elements(in.as<In>(), factor, out.as<Out>(), chunk.length);
    };
    // Only scaling into another list can change the dtype.
    if constexpr (kLists > 1 && std::is_same_v<Rule, ScaleRule>) {
      return with_element_type(out.dtype, into);
    } else {
      return into(In{});
    }
  });
  if (!all_finite) {
    non_finite.raise();
  }
}

template <typename Rule, typename... Lists>
void multiply(const CudaContext& context, const Rule& rule, Flag non_finite,
              const Lists&... lists) {
  for_each_table(
      [&](const auto& table) {
        cuda::launch(context, multiply_chunks<sizeof...(Lists), Rule>, table.chunks(), {kThreads},
                     table, rule, non_finite);
      },
      lists...);
}

}  // namespace

void l2_norm(const CudaContext& context, ReadList tensors, const Norms<float>& norms,
             Flag non_finite) {
  const bool has_each = norms.per_tensor != nullptr;
  const int64_t count = has_each ? std::ssize(tensors) : 0;
  const int64_t chunks = count_chunks(tensors);
  auto* tensor_sums = context.scratch.array<double>(count + chunks);
  double* chunk_sums = tensor_sums + count;
  for_each_table(
      [&](const TensorTable<1>& table) {
        cuda::launch(context, sum_chunk_squares, table.chunks(), {kThreads}, table, chunk_sums);
        cuda::launch(context, finish_tensor_norms, has_each ? table.tensors : 0, {kSumThreads},
                     table, chunk_sums, tensor_sums, norms.per_tensor);
      },
      tensors);
  cuda::launch(context, finish_total_norm, 1, {kSumThreads}, has_each ? tensor_sums : chunk_sums,
               has_each ? count : chunks, norms.total, non_finite);
}

void max_norm(const CudaContext& context, ReadList tensors, float* total) {
  const int64_t chunks = count_chunks(tensors);
  auto* maxima = context.scratch.array<LargestMagnitude>(chunks);
  for_each_table(
      [&](const TensorTable<1>& table) {
        cuda::launch(context, find_chunk_maxima, table.chunks(), {kThreads}, table, maxima);
      },
      tensors);
  cuda::launch(context, finish_max_norm, 1, {kSumThreads}, maxima, chunks, total);
}

void l2_norm_backward(const CudaContext& context, ReadList tensors, const Norms<const float>& norms,
                      const Norms<const float>& grad_norms, WriteList gradients) {
  multiply(context, NormGradientRule{norms, grad_norms}, Flag{}, tensors, gradients);
}

void scale(const CudaContext& context, WriteList tensors, const Factor& factor, Flag non_finite) {
  multiply(context, ScaleRule{factor}, non_finite, tensors);
}

void scale(const CudaContext& context, ReadList sources, WriteList targets, const Factor& factor,
           Flag non_finite) {
  multiply(context, ScaleRule{factor}, non_finite, sources, targets);
}

}  // namespace onepass::multi_tensor
