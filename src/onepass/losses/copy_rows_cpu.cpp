// Spreads copy_rows over threads.
#include "onepass/losses/copy_rows_simd.h"
#include "onepass/losses/matrices.h"

namespace onepass::losses {

void copy_rows(const CpuContext& context, const RowCopy& copy) {
  constexpr int64_t kSegmentLength = 32768;
  const Segments segments(copy.rows, copy.source.columns, kSegmentLength, Segments::kUnlimited);
  const auto loop = with_isa(context.isa, [](auto isa) { return CopyLoops<isa>::copy_segment; });
  context.threads.for_each(segments.count(), ceil_div(kSegmentLength, copy.source.columns),
                           [&](int64_t index) { loop(copy, segments[index]); });
}

}  // namespace onepass::losses
