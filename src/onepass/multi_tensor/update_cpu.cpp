// Spreads an optimiser's step over threads.
#include "onepass/multi_tensor/packed_simd.h"
#include "onepass/multi_tensor/update_simd.h"

namespace onepass::multi_tensor {
namespace {

// Calls `advance(table, chunk, steps)`.
template <typename Update, typename Advance>
void for_each_chunk(const CpuContext& context, const UpdateLists& lists, const Advance& advance) {
  constexpr int64_t kChunksPerThread = 4;
  Update::for_each_table(lists, [&](const auto& table) {
    context.threads.for_each(table.chunks(), kChunksPerThread, [&](int64_t index) {
      const Segment chunk = table.chunk(index);
      advance(table, chunk, steps_of(table, chunk.line));
    });
  });
}

}  // namespace

void update(const CpuContext& context, const UpdateLists& lists, const UpdateSettings& settings) {
  if (settings.gradients.is_skipped()) {
    if (settings.skipped_steps != nullptr) {
      ++*settings.skipped_steps;
    }
    return;
  }
  for (const FlatView<void>& steps : lists.steps) {
    ++*steps.as<float>();
  }
  if (settings.is_packed()) {
    const auto loop = with_isa(context.isa, [](auto isa) { return PackedLoops<isa>::advance; });
    with_packed_update(settings, [&]<typename Update>(const Update& chosen) {
      for_each_chunk<Update>(context, lists, [&](const auto& table, Segment chunk, float steps) {
        loop(settings, PackedChunk(chosen, table, chunk), steps);
      });
    });
    return;
  }
  const auto loop = with_isa(context.isa, [](auto isa) { return UpdateLoops<isa>::advance; });
  with_update(settings, [&]<typename Update>(const Update&) {
    for_each_chunk<Update>(context, lists, [&](const auto& table, Segment chunk, float steps) {
      loop(settings, UpdateChunk(table, chunk), steps);
    });
  });
}

}  // namespace onepass::multi_tensor
