#include "onepass/torch/losses/head_cross_entropy.h"

#include "onepass/losses/tokens.h"
#include "onepass/torch/losses/settings.h"

namespace onepass::ops {
namespace {

losses::CrossEntropyInputs with_labels(const HeadLabels& head, const TileLogits& logits,
                                       const float* target_logits = nullptr) {
  return {logits.values, head.labels, logits.tokens, head.first_class + logits.tile.classes.start,
          target_logits};
}

// Of a tile whose logits a GPU stores in half precision. Otherwise it is empty.
Result unrounded_targets(const HeadLabels& head, LogitProduct& product, Tile tile,
                         at::Device device) {
  const bool is_rounded = device.is_cuda() && head.precision != at::kFloat;
  Result logits = Call(device).result_if(is_rounded, {tile.rows.size}, at::kFloat);
  if (is_rounded) {
    product.run_on_operands(tile, head.labels, head.first_class,
                            [&](const auto& context, const losses::HeadTile& operands) {
                              losses::find_target_logits(context, operands, logits.data<float>());
                            });
  }
  return logits;
}

void find_unit(Call& call, const HeadLabels& head, const losses::Upstream& upstream,
               losses::Normalizers* normalizers) {
  const losses::ChooseUnit step{head.labels, upstream, head.precision == at::kHalf, normalizers};
  call.run([&](const auto& context) { losses::run_step(context, step); });
}

struct SummaryEpilogue {
  const HeadLabels& head;
  Result targets;
  losses::RowSummary* summaries;

  void operator()(const auto& context, const TileLogits& logits) const {
    losses::summarize_tile(context, with_labels(head, logits, targets.data<float>()),
                           logits.tile.classes.start == 0, summaries);
  }
};

struct SummaryAndGradientEpilogue {
  const HeadLabels& head;
  Result targets;
  const losses::Normalizers* normalizers;
  losses::RowSummary* summaries;
  const at::Tensor& gradient;

  void operator()(const auto& context, const TileLogits& logits) const {
    losses::summarize_with_gradient(context, with_labels(head, logits, targets.data<float>()),
                                    normalizers, summaries, Call::write_rows(gradient));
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
      losses::run_step(context, losses::AddNumberSlopes{inputs, saved, slopes});
    }
    losses::cross_entropy_backward(context, inputs, {saved.summaries, in_units, saved.upstream},
                                   Call::write_rows(gradient));
  }
};

}  // namespace

void CrossEntropyForward::summarize(LogitProduct& product, Tile tile,
                                    const at::Tensor& logits) const {
  if (product.is_fused()) {
    product.run_on_operands(tile, head_.labels, head_.first_class,
                            [&](const auto& context, const losses::HeadTile& operands) {
                              losses::summarize_product(context, operands, tile.classes.start == 0,
                                                        summaries_, {},
                                                        product.max_scratch_bytes());
                            });
    return;
  }
  product.run(
      tile, logits,
      SummaryEpilogue{head_, unrounded_targets(head_, product, tile, logits.device()), summaries_});
}

void CrossEntropyForward::choose_unit(Call& call) const {
  find_unit(call, head_, {}, normalizers_);
}

void CrossEntropyForward::summarize_with_gradient(LogitProduct& product, Tile tile,
                                                  const at::Tensor& gradient) const {
  product.run(
      tile, gradient,
      SummaryAndGradientEpilogue{head_, unrounded_targets(head_, product, tile, gradient.device()),
                                 normalizers_, summaries_, gradient});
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

GradientSum::Correction CrossEntropyBackward::plan_correction(const LinearLayer& layer,
                                                              const HeadRows& rows) {
  if (!layer.is_fused) {
    return nullptr;
  }
  const Result& rounding =
      rounding_.emplace(Call(layer.input.device()).result({rows.count()}, at::kFloat));
  rounding.tensor().zero_();
  return [&](Range range, const losses::RowCopy& copy) {
    Call call(layer.weight.device());
    const losses::HeadTile tile{{{}, call.read_strided<2>(layer.weight), nullptr},
                                head_.labels,
                                rows.tokens() + range.start,
                                head_.first_class};
    call.run_on_gpu([&](const auto& context) {
      losses::copy_without_rounding(context, tile, rounding.data<float>() + range.start, copy);
    });
  };
}

void CrossEntropyBackward::differentiate(LogitProduct& product, Tile tile, const at::Tensor& kept,
                                         const at::Tensor& gradient, bool is_first_sweep) const {
  losses::NumberSlopes* slopes =
      is_first_sweep && number_slopes_ != nullptr ? number_slopes_ + tile.rows.start : nullptr;
  if (product.is_fused()) {
    float* rounding = is_first_sweep && rounding_.has_value()
                          ? rounding_->data<float>() + tile.rows.start
                          : nullptr;
    product.run_on_operands(
        tile, head_.labels, head_.first_class,
        [&](const auto& context, const losses::HeadTile& operands) {
          losses::differentiate_product(
              context, operands, {saved_, in_units_, slopes, rounding, Call::write_rows(gradient)});
        });
    return;
  }
  const GradientEpilogue epilogue{head_, saved_, in_units_, slopes, gradient};
  if (kept.defined()) {
    product.run_on_stored(tile, kept, epilogue);
  } else {
    product.run(tile, gradient, epilogue);
  }
}

}  // namespace onepass::ops
