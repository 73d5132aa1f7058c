// Spreads an optimiser's step over threads.
#include "onepass/multi_tensor/update_simd.h"

namespace onepass::multi_tensor {

void update(const CpuContext& context, const UpdateLists& lists, const UpdateSettings& settings) {
  constexpr int64_t kChunksPerThread = 4;
  if (settings.gradients.is_skipped()) {
    if (settings.skipped_steps != nullptr) {
      ++*settings.skipped_steps;
    }
    return;
  }
  for (const FlatView<void>& steps : lists.steps) {
    ++*steps.as<float>();
  }
  const auto loop = with_isa(context.isa, [](auto isa) { return UpdateLoops<isa>::advance; });
  with_update(settings, [&]<typename Update>(const Update&) {
    Update::for_each_table(lists, [&](const auto& table) {
      context.threads.for_each(table.chunks(), kChunksPerThread, [&](int64_t index) {
        const Segment chunk = table.chunk(index);
        loop(settings, UpdateChunk(table, chunk), steps_of(table, chunk.line));
      });
    });
  });
}

}  // namespace onepass::multi_tensor
