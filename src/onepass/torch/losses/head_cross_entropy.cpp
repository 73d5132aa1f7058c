#include "onepass/torch/losses/head_cross_entropy.h"

#include "onepass/losses/tokens.h"
#include "onepass/torch/losses/settings.h"

namespace onepass::ops {
namespace {

losses::CrossEntropyInputs with_labels(const HeadLabels& head, const TileLogits& logits) {
  return {logits.values, head.labels, logits.tokens, head.first_class + logits.tile.classes.start};
}

void find_unit(Call& call, const HeadLabels& head, const losses::Upstream& upstream,
               losses::Normalizers* normalizers) {
  const losses::ChooseUnit step{head.labels, upstream, head.precision == at::kHalf, normalizers};
  call.run([&](const auto& context) { losses::run_step(context, step); });
}

struct SummaryEpilogue {
  const HeadLabels& head;
  losses::RowSummary* summaries;

  void operator()(const auto& context, const TileLogits& logits) const {
    losses::summarize_tile(context, with_labels(head, logits), logits.tile.classes.start == 0,
                           summaries);
  }
};

struct SummaryAndGradientEpilogue {
  const HeadLabels& head;
  const losses::Normalizers* normalizers;
  losses::RowSummary* summaries;
  const at::Tensor& gradient;

  void operator()(const auto& context, const TileLogits& logits) const {
    losses::summarize_with_gradient(context, with_labels(head, logits), normalizers, summaries,
                                    Call::write_rows(gradient));
  }
};

struct GradientEpilogue {
  const HeadLabels& head;
  const losses::GradientInputs& saved;
  const losses::Normalizers* in_units;
  losses::NumberSlopes* slopes;
  const at::Tensor& gradient;

  void operator()(const auto& context, const TileLogits& logits) const {
    const losses::CrossEntropyInputs inputs = with_labels(head, logits);
    if (slopes != nullptr) {
      losses::run_step(context,
                       losses::AddNumberSlopes{inputs, saved, slopes + logits.tile.rows.start});
    }
    losses::cross_entropy_backward(context, inputs, {saved.summaries, in_units, saved.upstream},
                                   Call::write_rows(gradient));
  }
};

}  // namespace

void CrossEntropyForward::summarize(LogitProduct& product, Tile tile,
                                    const at::Tensor& logits) const {
  product.run(tile, logits, SummaryEpilogue{head_, summaries_});
}

void CrossEntropyForward::choose_unit(Call& call) const {
  find_unit(call, head_, {}, normalizers_);
}

void CrossEntropyForward::summarize_with_gradient(LogitProduct& product, Tile tile,
                                                  const at::Tensor& gradient) const {
  product.run(tile, gradient,
              SummaryAndGradientEpilogue{head_, normalizers_, summaries_, gradient});
}

const float* CrossEntropyBackward::choose_scale(Call& call, Strategy strategy) {
  in_units_ =
      storage_.emplace(call.result({kNormalizerFloats}, at::kFloat)).data<losses::Normalizers>();
  if (strategy == Strategy::kKeepLogits) {
    find_unit(call, head_, saved_.upstream, in_units_);
  } else {
    const losses::ScaleUnit step{saved_.normalizers, saved_.upstream, &in_units_->unit};
    call.run([&](const auto& context) { losses::run_step(context, step); });
  }
  return &in_units_->unit;
}

void CrossEntropyBackward::differentiate(LogitProduct& product, Tile tile, const at::Tensor& kept,
                                         const at::Tensor& gradient, bool is_first_sweep) const {
  const GradientEpilogue epilogue{head_, saved_, in_units_,
                                  is_first_sweep ? number_slopes_ : nullptr, gradient};
  if (kept.defined()) {
    product.run_on_stored(tile, kept, epilogue);
  } else {
    product.run(tile, gradient, epilogue);
  }
}

}  // namespace onepass::ops
