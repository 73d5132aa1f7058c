// Spreads cross-entropy over threads.
#include <algorithm>
#include <cstddef>
#include <cstring>
#include <numeric>

#include "onepass/losses/cross_entropy.h"
#include "onepass/losses/cross_entropy_simd.h"
#include "onepass/losses/token_math.h"

namespace onepass::losses {
namespace {

constexpr int64_t kSegmentLogits = 32768;
constexpr int64_t kTokensPerTask = 1024;

// The work on a tile's segments, with this processor's loops.
class SegmentWork {
 public:
  SegmentWork(const CpuContext& context, const CrossEntropyInputs& inputs)
      : context_(context),
        inputs_(inputs),
        segments_(inputs.logits.rows, inputs.logits.columns, kSegmentLogits, kMaxSegmentsPerRow) {}

  [[nodiscard]] int64_t count() const { return segments_.count(); }
  [[nodiscard]] int64_t per_row() const { return segments_.per_line(); }
  // How many segments, or rows, are worth a thread.
  [[nodiscard]] int64_t grain() const { return ceil_div(kSegmentLogits, inputs_.logits.columns); }

  void summarize(int64_t index, RowSummary* parts) const {
    const Segment segment = segments_[index];
    if (const int64_t token = inputs_.token(segment.line); !inputs_.labels.is_ignored(token)) {
      const auto loop =
          with_isa(context_.isa, [](auto isa) { return CrossEntropyLoops<isa>::summarize; });
      parts[index] = loop(inputs_, segment, inputs_.locate(inputs_.labels.target(token), segment));
    }
  }

  [[nodiscard]] const RowSummary* summarize_all() const {
    auto* parts = context_.scratch.array<RowSummary>(count());
    context_.threads.for_each(count(), grain(), [&](int64_t index) { summarize(index, parts); });
    return parts;
  }

  void write_gradient(int64_t index, const GradientInputs& saved,
                      const RowsView<void>& grad_logits) const {
    const Segment segment = segments_[index];
    const int64_t token = inputs_.token(segment.line);
    if (inputs_.labels.is_ignored(token)) {
      const int64_t element_size = size_of(grad_logits.dtype);
      const int64_t offset = grad_logits.offsets[segment.line] + segment.start;
      std::memset(grad_logits.as<std::byte>() + offset * element_size, 0,
                  segment.length * element_size);
      return;
    }
    const auto loop =
        with_isa(context_.isa, [](auto isa) { return CrossEntropyLoops<isa>::write_gradient; });
    loop(inputs_, segment, inputs_.locate(inputs_.labels.target(token), segment),
         gradient_of(inputs_.labels, saved, token), grad_logits);
  }

 private:
  const CpuContext& context_;
  const CrossEntropyInputs& inputs_;
  Segments segments_;
};

void finish_from_parts(const CpuContext& context, const Labels& labels, const RowSummary* parts,
                       int64_t parts_per_token, const LossOutputs& outputs) {
  const int64_t tasks = ceil_div(labels.tokens, kTokensPerTask);
  auto* totals = context.scratch.array<LossTotals>(tasks);
  context.threads.for_each(tasks, 1, [&](int64_t task) {
    const int64_t end = std::min((task + 1) * kTokensPerTask, labels.tokens);
    LossTotals total{};
    for (int64_t token = task * kTokensPerTask; token < end; ++token) {
      total = total + finish_token(labels, token, parts + token * parts_per_token, parts_per_token,
                                   outputs);
    }
    totals[task] = total;
  });
  finish_batch(labels, std::accumulate(totals, totals + tasks, LossTotals{}), outputs);
}

}  // namespace

void cross_entropy_forward(const CpuContext& context, const CrossEntropyInputs& inputs,
                           const LossOutputs& outputs) {
  const SegmentWork work(context, inputs);
  finish_from_parts(context, inputs.labels, work.summarize_all(), work.per_row(), outputs);
}

void summarize_tile(const CpuContext& context, const CrossEntropyInputs& inputs, bool is_first,
                    RowSummary* summaries) {
  const SegmentWork work(context, inputs);
  const RowSummary* parts = work.summarize_all();
  context.threads.for_each(inputs.logits.rows, kTokensPerTask, [&](int64_t row) {
    store_summary(inputs, row, parts + row * work.per_row(), work.per_row(), is_first, summaries);
  });
}

void finish_loss(const CpuContext& context, const Labels& labels, const LossOutputs& outputs) {
  finish_from_parts(context, labels, outputs.summaries, 1, outputs);
}

void cross_entropy_backward(const CpuContext& context, const CrossEntropyInputs& inputs,
                            const GradientInputs& saved, const RowsView<void>& grad_logits) {
  const SegmentWork work(context, inputs);
  context.threads.for_each(work.count(), work.grain(),
                           [&](int64_t index) { work.write_gradient(index, saved, grad_logits); });
}

// One thread takes a whole row, so its second reading comes from that core's cache.
void summarize_with_gradient(const CpuContext& context, const CrossEntropyInputs& inputs,
                             const Normalizers* normalizers, RowSummary* summaries,
                             const RowsView<void>& grad_logits) {
  const SegmentWork work(context, inputs);
  auto* parts = context.scratch.array<RowSummary>(work.count());
  context.threads.for_each(inputs.logits.rows, work.grain(), [&](int64_t row) {
    const int64_t first = row * work.per_row();
    for (int64_t index = first; index < first + work.per_row(); ++index) {
      work.summarize(index, parts);
    }
    store_summary(inputs, row, parts + first, work.per_row(), true, summaries);
    for (int64_t index = first; index < first + work.per_row(); ++index) {
      work.write_gradient(index, {summaries, normalizers, {}}, grad_logits);
    }
  });
}

}  // namespace onepass::losses
