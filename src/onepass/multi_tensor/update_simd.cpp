#include "onepass/multi_tensor/update_simd.h"

#include "onepass/core/lanes.h"

namespace onepass::multi_tensor {
namespace {

template <typename T, typename Update>
void advance_chunk(const Update update, const UpdateChunk chunk, float steps) {
  using State = Update::template State<T>;
  // Several registers hide the latency of the root and the division. The noise is made for one.
  using V = std::conditional_t<Update::template kRoundsAtRandom<T>, NarrowLanes, WideLanes>;
  const ElementStep step(update, steps);
  const simd::Bits positions = __builtin_convertvector(simd::numbers(), simd::Bits) + chunk.start;
  const auto advance_lanes = [&](int offset, auto count) __attribute__((always_inline)) {
    V parameter = V::load(chunk.parameter.as<T>() + offset, count);
    std::array<V, Update::kStates> states;
    ONEPASS_UNROLL
    for (int state = 0; state < Update::kStates; ++state) {
      states[state] = V::load(static_cast<State*>(chunk.states[state]) + offset, count);
    }
    step.template advance<T>(parameter,
                             V::load(static_cast<const T*>(chunk.gradient) + offset, count), states,
                             positions + static_cast<uint32_t>(offset));
    parameter.store(chunk.parameter.as<T>() + offset, count);
    ONEPASS_UNROLL
    for (int state = 0; state < Update::kStates; ++state) {
      states[state].store(static_cast<State*>(chunk.states[state]) + offset, count);
    }
  };
  const auto length = static_cast<int>(chunk.parameter.size);
  int done = 0;
  for (; length - done >= V::kCount; done += V::kCount) {
    advance_lanes(done, std::integral_constant<int, V::kCount>{});
  }
  if (done < length) {
    advance_lanes(done, length - done);
  }
}

}  // namespace

template <CpuIsa kIsa>
void UpdateLoops<kIsa>::advance(const UpdateSettings& settings, const UpdateChunk& chunk,
                                float steps) {
  with_update(settings, [&](const auto& update) {
    with_element_type(chunk.parameter.dtype,
                      [&]<typename T>(T) { advance_chunk<T>(update, chunk, steps); });
  });
}

template struct UpdateLoops<kThisIsa>;

}  // namespace onepass::multi_tensor
