// An optimiser's step on the GPU. A block takes one chunk of one parameter, and a thread has its
// part of the parameter, the gradient and every state in flight at once.
#include <algorithm>
#include <array>
#include <utility>

#include "launch.cuh"
#include "multi_tensor/packed_chunk.cuh"
#include "onepass/multi_tensor/update_math.h"
#include "pack.cuh"

namespace onepass::multi_tensor {
namespace {

using cuda::Floats;

// Several blocks on a multiprocessor overlap one's loads with another's stores. With too few chunks
// to fill the GPU, latency is what counts, and the largest blocks make fewer trips to memory.
constexpr int kThreads = 512;
constexpr int kMostThreads = 1024;
// Packed state leaves less time for each element, so a thread spreads its set-up over more of them.
constexpr int kPackedThreads = 256;

__device__ int block_threads() { return static_cast<int>(blockDim.x); }

// A thread's elements, side by side and aligned for one access.
template <int kItsCount>
struct Adjacent {
  static constexpr int kCount = kItsCount;
  int first;

  [[nodiscard]] __device__ int offset(int own) const { return first + own; }
  template <typename T>
  __device__ Floats<kCount> load(const T* source) const {
    using Pack = cuda::Pack<T, kCount>;
    return Pack(*reinterpret_cast<const Pack*>(source + first)).to_floats();
  }
  template <typename T>
  __device__ void store(T* target, const Floats<kCount>& values) const {
    cuda::store_pack(target + first, values);
  }
};

// A thread's elements, a block apart, for any alignment and length.
struct Spread {
  static constexpr int kCount = 4;
  int first, end;

  [[nodiscard]] __device__ int offset(int own) const { return first + own * block_threads(); }
  template <typename T>
  __device__ Floats<kCount> load(const T* source) const {
    Floats<kCount> values;
#pragma unroll
    for (int own = 0; own < kCount; ++own) {
      values[own] = to_float(offset(own) < end ? source[offset(own)] : T{});
    }
    return values;
  }
  template <typename T>
  __device__ void store(T* target, const Floats<kCount>& values) const {
#pragma unroll
    for (int own = 0; own < kCount; ++own) {
      if (offset(own) < end) {
        cuda::store_pack(target + offset(own), Floats<1>{values[own]});
      }
    }
  }
};

template <typename T, typename Update, typename Elements>
__device__ void advance_elements(const UpdateChunk& chunk, const ElementStep<Update>& step,
                                 const Elements& elements) {
  using State = Update::template State<T>;
  auto parameters = elements.load(chunk.parameter.as<T>());
  const auto gradients = elements.load(static_cast<const T*>(chunk.gradient));
  std::array<Floats<Elements::kCount>, Update::kStates> states;
#pragma unroll
  for (int state = 0; state < Update::kStates; ++state) {
    states[state] = elements.load(static_cast<const State*>(chunk.states[state]));
  }
#pragma unroll
  for (int own = 0; own < Elements::kCount; ++own) {
    std::array<float, Update::kStates> own_states;
#pragma unroll
    for (int state = 0; state < Update::kStates; ++state) {
      own_states[state] = states[state][own];
    }
    step.template advance<T>(parameters[own], gradients[own], own_states,
                             chunk.start + static_cast<uint32_t>(elements.offset(own)));
#pragma unroll
    for (int state = 0; state < Update::kStates; ++state) {
      states[state][own] = own_states[state];
    }
  }
  elements.store(chunk.parameter.as<T>(), parameters);
#pragma unroll
  for (int state = 0; state < Update::kStates; ++state) {
    elements.store(static_cast<State*>(chunk.states[state]), states[state]);
  }
}

template <typename T, typename Update>
__device__ void advance_chunk(const UpdateChunk& chunk, const ElementStep<Update>& step) {
  using State = Update::template State<T>;
  constexpr int kCount = cuda::kWidestAccess / sizeof(State);
  bool is_aligned = cuda::is_aligned_for<cuda::Pack<T, kCount>>(chunk.parameter.data) &&
                    cuda::is_aligned_for<cuda::Pack<T, kCount>>(chunk.gradient);
#pragma unroll
  for (int state = 0; state < Update::kStates; ++state) {
    is_aligned = is_aligned && cuda::is_aligned_for<cuda::Pack<State, kCount>>(chunk.states[state]);
  }
  const auto length = static_cast<int>(chunk.parameter.size);
  const int packed = is_aligned ? length / kCount * kCount : 0;
#pragma unroll 1
  for (int first = cuda::thread_index() * kCount; first < packed;
       first += block_threads() * kCount) {
    advance_elements<T>(chunk, step, Adjacent<kCount>{first});
  }
#pragma unroll 1
  for (int first = packed + cuda::thread_index(); first < length;
       first += block_threads() * Spread::kCount) {
    advance_elements<T>(chunk, step, Spread{first, length});
  }
}

template <typename Rule, Storage kStorage, typename Table>
__device__ void advance_segment(const Update<Rule, kStorage>& update, const Table& table,
                                Segment segment, float steps) {
  const UpdateChunk chunk(table, segment);
  const ElementStep step(update, steps);
  with_element_type(chunk.parameter.dtype, [&]<typename T>(T) { advance_chunk<T>(chunk, step); });
}

template <typename Rule, Storage kStorage, bool kHasCodes, typename Table>
__device__ void advance_segment(const PackedUpdate<Rule, kStorage, kHasCodes>& update,
                                const Table& table, Segment segment, float steps) {
  using Update = PackedUpdate<Rule, kStorage, kHasCodes>;
  const PackedChunk chunk(update, table, segment);
  const PackedChunk staged = stage_scales<Update::kScales>(chunk);
  const PackedStep step(update, steps);
  __syncthreads();
  with_element_type(chunk.parameter.dtype, [&]<typename T>(T) {
    if constexpr (Update::template kTakes<T>) {
      advance_packed_chunk<T>(staged, step);
    }
  });
  __syncthreads();
  copy_scales<Update::kScales>(staged, chunk);
}

__device__ void count_skipped_step(int64_t* skipped_steps) {
  if (skipped_steps != nullptr && cuda::block_index() == 0 && cuda::thread_index() == 0) {
    ++*skipped_steps;
  }
}

template <typename Update>
__global__ void __launch_bounds__(kMostThreads)
    advance_chunks(const __grid_constant__ typename Update::Table table,
                   const __grid_constant__ Update update, bool counts_steps,
                   int64_t* skipped_steps) {
  const Segment segment = table.chunk(cuda::block_index());
  const float steps = steps_of(table, segment.line) + 1;
  if (update.gradients.is_skipped()) {
    count_skipped_step(skipped_steps);
    return;
  }
  advance_segment(update, table, segment, steps);
  if (counts_steps) {
    __syncthreads();  // every thread has read the old count
    if (cuda::thread_index() == 0) {
      steps_of(table, segment.line) = steps;
    }
  }
}

__global__ void count_steps(const __grid_constant__ TensorTable<1> steps, GradientControl gradients,
                            int64_t* skipped_steps) {
  static_assert(TensorTable<1>::kCapacity <= kMostThreads);
  if (gradients.is_skipped()) {
    count_skipped_step(skipped_steps);
  } else {
    ++*static_cast<float*>(steps.data[0][cuda::thread_index()]);
  }
}

}  // namespace

void update(const CudaContext& context, const UpdateLists& lists, const UpdateSettings& settings) {
  // A parameter's only block may count its step, with no other left to read the old count.
  const bool blocks_count_steps = std::ranges::all_of(lists.parameters, [](const auto& parameter) {
    return ceil_div(parameter.size, kChunkElements) == 1;
  });
  const int64_t few_chunks = cuda::device_attribute(cudaDevAttrMultiProcessorCount);
  int64_t* skipped_steps = settings.skipped_steps;  // for the first launch that counts steps
  const int threads = settings.is_packed() ? kPackedThreads : kThreads;
  const auto launch = [&]<typename Update>(const Update& chosen) {
    Update::for_each_table(lists, [&](const Update::Table& table) {
      cuda::launch(context, advance_chunks<Update>, table.chunks(),
                   {table.chunks() <= few_chunks ? kMostThreads : threads}, table, chosen,
                   blocks_count_steps,
                   blocks_count_steps ? std::exchange(skipped_steps, nullptr) : nullptr);
    });
  };
  if (settings.is_packed()) {
    with_packed_update(settings, launch);
  } else {
    with_update(settings, launch);
  }
  if (!blocks_count_steps) {
    for_each_table(
        [&](const TensorTable<1>& steps) {
          cuda::launch(context, count_steps, 1, {steps.tensors}, steps, settings.gradients,
                       std::exchange(skipped_steps, nullptr));
        },
        lists.steps);
  }
}

}  // namespace onepass::multi_tensor
