// Adam on the GPU, shaped for small tensors, where latency counts: a block has its whole chunk in
// flight at once.
#include <array>

#include "launch.cuh"
#include "onepass/multi_tensor/adam_math.h"

namespace onepass::multi_tensor {
namespace {

constexpr int kThreads = 1024;
constexpr int kThreadElements = kChunkElements / kThreads;

// Then its one block may count the step, with no other block left to read the old count.
ONEPASS_INLINE bool is_one_chunk(const AdamTable& table, int64_t tensor) {
  return table.chunk_starts[tensor + 1] - table.chunk_starts[tensor] == 1;
}

template <typename T>
__device__ void update_chunk(const AdamChunk& chunk, const AdamUpdate& update) {
  std::array<AdamValues<float>, kThreadElements> values{};
  std::array<float, kThreadElements> gradients{};
  const auto for_each_element = [&](const auto& body) {
#pragma unroll
    for (int own = 0; own < kThreadElements; ++own) {
      if (const int index = own * kThreads + cuda::thread_index(); index < chunk.parameter.size) {
        body(own, [index](const FlatView<void>& part) -> T& { return part.as<T>()[index]; });
      }
    }
  };
  for_each_element([&](int own, const auto& in) {
    values[own] = {to_float(in(chunk.parameter)), to_float(in(chunk.mean)),
                   to_float(in(chunk.mean_square))};
    gradients[own] = to_float(in(chunk.gradient));
  });
  for_each_element([&](int own, const auto& in) {
    const AdamValues<float> next = update(values[own], gradients[own]);
    in(chunk.parameter) = from_float<T>(next.parameter);
    in(chunk.mean) = from_float<T>(next.mean);
    in(chunk.mean_square) = from_float<T>(next.mean_square);
  });
}

__global__ void __launch_bounds__(kThreads)
    adam_chunks(const __grid_constant__ AdamTable table, const __grid_constant__ AdamRule rule) {
  const Segment segment = table.chunk(cuda::block_index());
  const AdamChunk chunk(table, segment);
  const float steps = steps_of(table, segment.line) + 1;
  with_element_type(chunk.parameter.dtype,
                    [&]<typename T>(T) { update_chunk<T>(chunk, AdamUpdate(rule, steps)); });
  __syncthreads();
  if (cuda::thread_index() == 0 && is_one_chunk(table, segment.line)) {
    steps_of(table, segment.line) = steps;
  }
}

__global__ void count_other_steps(const __grid_constant__ AdamTable table) {
  if (!is_one_chunk(table, cuda::thread_index())) {
    ++steps_of(table, cuda::thread_index());
  }
}

}  // namespace

void adam(const CudaContext& context, const AdamLists& lists, const AdamSettings& settings) {
  const AdamRule rule(settings);
  for_each_adam_table(lists, [&](const AdamTable& table) {
    cuda::launch(context, adam_chunks, table.chunks(), {kThreads}, table, rule);
    bool all_counted = true;
    for (int tensor = 0; tensor < table.tensors; ++tensor) {
      all_counted = all_counted && is_one_chunk(table, tensor);
    }
    cuda::launch(context, count_other_steps, all_counted ? 0 : 1, {table.tensors}, table);
  });
}

}  // namespace onepass::multi_tensor
