#include "onepass/torch/losses/settings.h"

#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "onepass/losses/tokens.h"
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
  const double cap = settings.softcap.value_or(1);
  const losses::LossNumbers numbers = losses::without_temperature(
      {checked("label_smoothing", smoothing, smoothing >= 0 && smoothing <= 1,
               "a number from 0 to 1"),
       checked("z_loss", settings.z_loss, settings.z_loss >= 0, "a finite number, 0 or more"),
       checked("softcap", cap, cap > 0, "a finite number above 0, or None"),
       checked("logit_scale", settings.logit_scale, true, "a finite number"),
       checked("temperature", settings.temperature,
               static_cast<float>(settings.temperature) >= losses::kLeastTemperature,
               "a finite number above 0")},
      settings.softcap.has_value());
  return {.ignore_index = settings.ignore_index,
          .reduction = reduction == "none" ? Reduction::kNone : unless_none,
          .label_smoothing = numbers.label_smoothing,
          .z_loss = numbers.z_loss,
          .softcap = numbers.softcap,
          .logit_scale = numbers.logit_scale,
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
          .logit_scale = options.logit_scale,
          .temperature = 1};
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

LossSettings LossSettings::with_layout(const at::Tensor& layout) const {
  LossSettings complete = *this;
  if (lacks_layout()) {
    complete.first_class = layout.const_data_ptr<int64_t>()[0];
    complete.classes = layout.const_data_ptr<int64_t>()[1];
  }
  return complete;
}

LossArguments::LossArguments(const char* op, const LossSettings& settings, const at::Tensor& input,
                             const c10::SymInt& own_classes, const at::Tensor& target,
                             const OptionalTensor& weight, const OptionalTensor& numbers,
                             int64_t shift)
    : op_(op),
      target_(target),
      weight_(weight),
      numbers_(numbers),
      shift_(shift),
      is_sharded_(settings.is_sharded()),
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
    Argument(op, "weight", *weight).is_float().is_on(input.device(), "input");
  }
  if (!settings.lacks_layout()) {
    check_class_weights(classes_);
  }
  if (numbers.has_value()) {
    check_saved(op, "numbers", *numbers, {kGivenNumbers}, input.device());
  }
  TORCH_CHECK_VALUE(numbers.has_value() || !settings.learns_numbers, "onepass.", op,
                    ": numbers is None, expected the tensor to learn");
  TORCH_CHECK_VALUE(
      settings.is_sharded() && !settings.lacks_layout()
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
  losses::LossNumbers* numbers = nullptr;
  if (numbers_.has_value()) {
    const auto* given = call.read_floats<losses::GivenNumbers>(*numbers_);
    call.run([&](const auto& context) {
      numbers = context.scratch.template array<losses::LossNumbers>(1);
      losses::run_step(context, losses::ReadNumbers{given, options_.softcap > 0, numbers});
    });
  }
  return {.tokens = tokens_.expect_int(),
          .classes = classes_.expect_int(),
          .targets = call.read_indices(target_),
          .options = options_,
          .class_weights = weight_.has_value() ? call.read_floats(*weight_) : nullptr,
          .shift = shift_ > 0 ? losses::Shift(target_.size(-1), shift_) : losses::Shift(),
          .stored_numbers = numbers};
}

void LossArguments::check_class_weights(const c10::SymInt& classes) const {
  if (weight_.has_value()) {
    Argument(op_, "weight", *weight_)
        .has_shape(weight_->sym_sizes().equals({classes}), "[", classes, "]: one for each class",
                   is_sharded_ ? " of every shard" : "");
  }
}

void LossArguments::check_host_values(const losses::Labels& labels) const {
  if (numbers_.has_value() && numbers_->is_cpu()) {
    const auto given = numbers_->accessor<const float, 1>();
    check_options(op_, {.reduction = "mean",
                        .label_smoothing = given[0],
                        .z_loss = given[1],
                        .softcap = given[2],
                        .logit_scale = given[3],
                        .temperature = given[4]});
  }
  for (int64_t token = 0; target_.is_cpu() && token < labels.tokens; ++token) {
    const int64_t target = labels.target(token);
    TORCH_CHECK_INDEX(labels.is_class(target) || target == options_.ignore_index, "onepass.", op_,
                      ": target is ", target, " at token ", labels.shift.label_of(token),
                      ", expected a class from 0 to ", labels.classes - 1, " or ignore_index, ",
                      options_.ignore_index);
  }
}

void LossArguments::check_for_backward(const LossSettings& settings, const LossUpstream& upstream,
                                       const LossSummaries& found) const {
  const at::Device device = target_.device();
  TORCH_CHECK_VALUE(!settings.lacks_layout(), "onepass.", op_,
                    ": classes is 0, expected the number that forward found");
  check_saved(op_, "grad_loss", upstream.grad_loss, loss_shape(), device);
  if (upstream.grad_entropy.has_value()) {
    check_saved(op_, "grad_entropy", *upstream.grad_entropy, token_shape_, device);
  }
  check_saved(op_, "summaries", found.summaries, summaries_shape(), device);
  check_saved(op_, "normalizers", found.normalizers, {kNormalizerFloats}, device);
}

losses::GradientInputs LossArguments::read_for_backward(Call& call, const LossUpstream& upstream,
                                                        const LossSummaries& found) const {
  losses::GradientInputs inputs{call.read_floats<losses::RowSummary>(found.summaries),
                                call.read_floats<losses::Normalizers>(found.normalizers),
                                {call.read_strided<1>(upstream.grad_loss.reshape(-1))}};
  if (upstream.grad_entropy.has_value() && options_.is_detailed) {
    inputs.upstream.entropy = call.read_strided<1>(upstream.grad_entropy->reshape(-1));
  }
  return inputs;
}

LossUpstream LossUpstream::of(const LossAndEntropies& given, const LossSettings& settings) {
  const OptionalTensor of_entropy =
      settings.has_entropies() ? if_defined(given.entropies) : std::nullopt;
  const bool needs_zeros = !given.loss.defined() && of_entropy.has_value();
  return {needs_zeros ? at::zeros_like(*of_entropy) : given.loss, of_entropy};
}

}  // namespace onepass::ops
