#include "onepass/torch/losses/settings.h"

#include <ATen/ops/zeros_like.h>

#include <cmath>
#include <utility>
#include <vector>

#include "onepass/torch/checks.h"

namespace onepass::ops {
namespace {

using losses::Reduction;

losses::CrossEntropyOptions check_options(const char* op, const LossSettings& settings) {
  const auto checked = [&](const char* name, double value, bool is_right, const char* wanted) {
    TORCH_CHECK_VALUE(is_right && std::isfinite(static_cast<float>(value)), "onepass.", op, ": ",
                      name, " is ", value, ", expected ", wanted);
    return static_cast<float>(value);
  };
  const std::string& reduction = settings.reduction;
  TORCH_CHECK_VALUE(reduction == "mean" || reduction == "sum" || reduction == "none", "onepass.",
                    op, ": reduction is '", reduction, "', expected 'mean', 'sum' or 'none'");
  const Reduction unless_none = reduction == "mean" ? Reduction::kMean : Reduction::kSum;
  const double smoothing = settings.label_smoothing;
  const std::optional<double>& cap = settings.softcap;
  // Dividing capped logits is the same as dividing both their scale and their cap.
  const float temperature = checked("temperature", settings.temperature,
                                    settings.temperature >= 1e-30, "a finite number above 0");
  return {.ignore_index = settings.ignore_index,
          .reduction = reduction == "none" ? Reduction::kNone : unless_none,
          .label_smoothing = checked("label_smoothing", smoothing, smoothing >= 0 && smoothing <= 1,
                                     "a number from 0 to 1"),
          .z_loss = checked("z_loss", settings.z_loss, settings.z_loss >= 0,
                            "a finite number, 0 or more"),
          .softcap = cap.has_value()
                         ? checked("softcap", *cap, *cap > 0, "a finite number above 0, or None") /
                               temperature
                         : 0.0F,
          .logit_scale =
              checked("logit_scale", settings.logit_scale, true, "a finite number") / temperature,
          .is_negated = settings.logprobs,
          .is_detailed = settings.detailed};
}

}  // namespace

LossSettings LossSettings::of(const TokenLossOptions& options) {
  return {.ignore_index = options.ignore_index,
          .reduction = options.reduction,
          .label_smoothing = options.label_smoothing,
          .z_loss = options.z_loss,
          .softcap = options.softcap,
          .logit_scale = options.logit_scale};
}

LossSettings LossSettings::of(const LogprobOptions& options) {
  return {.ignore_index = options.ignore_index,
          .reduction = "none",
          .softcap = options.softcap,
          .logit_scale = options.logit_scale,
          .temperature = options.temperature,
          .logprobs = true,
          .detailed = options.return_entropy};
}

LossSettings LossSettings::from(const c10::IValue& saved) {
  const std::vector<c10::IValue> items = saved.toTupleRef().elements().vec();
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return LossSettings{items.at(kIndex).to<std::tuple_element_t<kIndex, Tuple>>()...};
  }(std::make_index_sequence<std::tuple_size_v<Tuple>>{});
}

LossArguments::LossArguments(const char* op, const LossSettings& settings, const at::Tensor& input,
                             const c10::SymInt& own_classes, const at::Tensor& target,
                             const OptionalTensor& weight, int64_t shift)
    : op_(op),
      target_(target),
      weight_(weight),
      shift_(shift),
      options_(check_options(op, settings)),
      classes_(settings.is_sharded() ? settings.classes : own_classes),
      tokens_(1),
      token_shape_(input.sym_sizes().begin(), input.sym_sizes().end() - 1) {
  Argument(op, "target", target)
      .is_integer()
      .is_on(input.device(), "input")
      .has_shape(target.sym_sizes().equals(token_shape_), c10::SymIntArrayRef(token_shape_),
                 ": input has shape ", input.sym_sizes(), ", with a vector for each target");
  if (weight.has_value()) {
    Argument(op, "weight", *weight)
        .is_float()
        .is_on(input.device(), "input")
        .has_shape(weight->sym_sizes().equals({classes_}), "[", classes_, "]: one for each class",
                   settings.is_sharded() ? " of every shard" : "");
  }
  TORCH_CHECK_VALUE(
      settings.is_sharded()
          ? settings.first_class >= 0 && own_classes <= settings.classes - settings.first_class
          : settings.first_class == 0,
      "onepass.", op, ": this shard's ", own_classes, " classes start at ", settings.first_class,
      ", expected them within all ", classes_);
  if (shift != 0) {
    TORCH_CHECK_VALUE(shift > 0 && target.dim() > 0 && token_shape_.back() >= shift, "onepass.", op,
                      ": shift is ", shift,
                      ", expected 0 up to the length of a sequence, which is "
                      "the last size of target's ",
                      target.sym_sizes());
    token_shape_.back() = token_shape_.back() - shift;
  }
  for (const c10::SymInt& size : token_shape_) {
    tokens_ *= size;
  }
}

c10::SymIntArrayRef LossArguments::loss_shape() const {
  return options_.reduction == Reduction::kNone ? token_shape_ : c10::SymIntArrayRef{};
}

c10::SymDimVector LossArguments::summaries_shape() const {
  return {tokens_, int64_t{sizeof(losses::RowSummary) / sizeof(float)}};
}

losses::Labels LossArguments::read_labels(Call& call) const {
  return {.tokens = tokens_.expect_int(),
          .classes = classes_.expect_int(),
          .targets = call.read_indices(target_),
          .options = options_,
          .class_weights = weight_.has_value() ? call.read_floats(*weight_) : nullptr,
          .shift = shift_ > 0 ? losses::Shift(target_.size(-1), shift_) : losses::Shift()};
}

void LossArguments::check_host_targets(const losses::Labels& labels) const {
  for (int64_t token = 0; target_.is_cpu() && token < labels.tokens; ++token) {
    const int64_t target = labels.target(token);
    TORCH_CHECK_INDEX(labels.is_class(target) || target == options_.ignore_index, "onepass.", op_,
                      ": target is ", target, " at token ", labels.shift.label_of(token),
                      ", expected a class from 0 to ", labels.classes - 1, " or ignore_index, ",
                      options_.ignore_index);
  }
}

void LossArguments::check_upstream(const at::Tensor& grad_loss,
                                   const OptionalTensor& grad_entropy) const {
  check_saved(op_, "grad_loss", grad_loss, loss_shape(), target_.device());
  if (grad_entropy.has_value()) {
    check_saved(op_, "grad_entropy", *grad_entropy, token_shape_, target_.device());
  }
}

losses::Upstream LossArguments::read_upstream(Call& call, const at::Tensor& grad_loss,
                                              const OptionalTensor& grad_entropy) const {
  losses::Upstream upstream{call.read_strided<1>(grad_loss.reshape(-1))};
  if (grad_entropy.has_value() && options_.is_detailed) {
    upstream.entropy = call.read_strided<1>(grad_entropy->reshape(-1));
  }
  return upstream;
}

UpstreamTensors::UpstreamTensors(at::Tensor grad_loss, const at::Tensor& grad_entropy,
                                 const LossSettings& settings)
    : loss(std::move(grad_loss)),
      entropy(settings.has_entropies() ? if_defined(grad_entropy) : std::nullopt) {
  if (!loss.defined() && entropy.has_value()) {
    loss = at::zeros_like(*entropy);
  }
}

}  // namespace onepass::ops
