// Spreads cross-entropy over threads.
#include <algorithm>
#include <cstddef>
#include <cstring>
#include <numeric>

#include "onepass/losses/cross_entropy.h"
#include "onepass/losses/cross_entropy_math.h"
#include "onepass/losses/cross_entropy_simd.h"

namespace onepass::losses {
namespace {

constexpr int64_t kSegmentLogits = 32768;
constexpr int64_t kRowsPerTotal = 1024;

Segments split_rows(const RowsView<const void>& logits) {
  return {logits.rows, logits.columns, kSegmentLogits, kMaxSegmentsPerRow};
}

int64_t segments_per_thread(const RowsView<const void>& logits) {
  return ceil_div(kSegmentLogits, logits.columns);
}

}  // namespace

void cross_entropy_forward(const CpuContext& context, const CrossEntropyInputs& inputs, float* loss,
                           const StateToWrite& state) {
  const Segments segments = split_rows(inputs.logits);
  auto* parts = context.scratch.array<RowSummary>(segments.count());
  const auto summarize =
      with_isa(context.isa, [](auto isa) { return CrossEntropyLoops<isa>::summarize; });
  context.threads.for_each(
      segments.count(), segments_per_thread(inputs.logits), [&](int64_t index) {
        if (const Segment segment = segments[index]; !is_ignored(inputs, segment.line)) {
          parts[index] = summarize(inputs, segment);
        }
      });

  const int64_t groups = ceil_div(inputs.logits.rows, kRowsPerTotal);
  auto* totals = context.scratch.array<LossTotals>(groups);
  context.threads.for_each(groups, 1, [&](int64_t group) {
    const int64_t end = std::min((group + 1) * kRowsPerTotal, inputs.logits.rows);
    LossTotals total{};
    for (int64_t row = group * kRowsPerTotal; row < end; ++row) {
      const RowSummary* row_parts = parts + row * segments.per_line();
      total = total + finish_row(inputs, row, row_parts, segments.per_line(), loss, state);
    }
    totals[group] = total;
  });
  finish_loss(inputs.options.reduction, std::accumulate(totals, totals + groups, LossTotals{}),
              loss, state);
}

void cross_entropy_backward(const CpuContext& context, const CrossEntropyInputs& inputs,
                            const StateToRead& state, const Upstream& grad_loss,
                            const RowsView<void>& grad_logits) {
  const Segments segments = split_rows(inputs.logits);
  const auto write_gradient =
      with_isa(context.isa, [](auto isa) { return CrossEntropyLoops<isa>::write_gradient; });
  const int64_t element_size = size_of(grad_logits.dtype);
  context.threads.for_each(
      segments.count(), segments_per_thread(inputs.logits), [&](int64_t index) {
        const Segment segment = segments[index];
        if (is_ignored(inputs, segment.line)) {
          const int64_t offset = grad_logits.offsets[segment.line] + segment.start;
          std::memset(grad_logits.as<std::byte>() + offset * element_size, 0,
                      segment.length * element_size);
        } else {
          write_gradient(inputs, segment, RowGradient(inputs, state, grad_loss, segment.line),
                         grad_logits);
        }
      });
}

}  // namespace onepass::losses
