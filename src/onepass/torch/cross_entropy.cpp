// losses.cross_entropy: checks, dispatch and autograd.
#include "onepass/losses/cross_entropy.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include <cmath>
#include <tuple>

#include "onepass/torch/checks.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {

using at::Tensor;
using losses::Reduction;

constexpr const char* kName = "losses.cross_entropy";
constexpr int64_t kSummaryFloats = sizeof(losses::RowSummary) / sizeof(float);
constexpr int64_t kNormalizerFloats = sizeof(losses::Normalizers) / sizeof(float);

losses::CrossEntropyOptions check_options(int64_t ignore_index, c10::string_view reduction,
                                          double label_smoothing, double z_loss,
                                          std::optional<double> softcap, double logit_scale) {
  const auto checked = [](const char* name, double value, bool is_right, const char* wanted) {
    TORCH_CHECK_VALUE(is_right && std::isfinite(static_cast<float>(value)), "onepass.", kName, ": ",
                      name, " is ", value, ", expected ", wanted);
    return static_cast<float>(value);
  };
  TORCH_CHECK_VALUE(reduction == "mean" || reduction == "sum" || reduction == "none", "onepass.",
                    kName, ": reduction is '", reduction, "', expected 'mean', 'sum' or 'none'");
  const Reduction unless_none = reduction == "mean" ? Reduction::kMean : Reduction::kSum;
  return {ignore_index,
          reduction == "none" ? Reduction::kNone : unless_none,
          checked("label_smoothing", label_smoothing, label_smoothing >= 0 && label_smoothing <= 1,
                  "a number from 0 to 1"),
          checked("z_loss", z_loss, z_loss >= 0, "a finite number, 0 or more"),
          softcap.has_value()
              ? checked("softcap", *softcap, *softcap > 0, "a finite number above 0, or None")
              : 0.0F,
          checked("logit_scale", logit_scale, true, "a finite number")};
}

struct Arguments {
  const Tensor &input, &target;
  const OptionalTensor& weight;
  losses::CrossEntropyOptions options;

  [[nodiscard]] c10::SymIntArrayRef loss_shape() const {
    return options.reduction == Reduction::kNone ? target.sym_sizes() : c10::SymIntArrayRef{};
  }
};

void check(const Arguments& args) {
  const Tensor& input = args.input;
  Argument(kName, "input", input)
      .is_float()
      .has_shape(input.dim() >= 1 && input.sym_size(-1) >= 1, "[..., classes], with 1 or more");
  const c10::SymIntArrayRef tokens = input.sym_sizes().slice(0, input.dim() - 1);
  Argument(kName, "target", args.target)
      .is_integer()
      .is_on(input.device(), "input")
      .has_shape(args.target.sym_sizes().equals(tokens), tokens, ": input has shape ",
                 input.sym_sizes(), " and its classes come last");
  if (args.weight.has_value()) {
    Argument(kName, "weight", *args.weight)
        .is_float()
        .is_on(input.device(), "input")
        .has_shape(args.weight->sym_sizes().equals({input.sym_size(-1)}), "[", input.sym_size(-1),
                   "]: one for each class");
  }
}

losses::CrossEntropyInputs read_inputs(Call& call, const Arguments& args) {
  return {call.read_rows(args.input), call.read_indices(args.target),
          args.weight.has_value() ? call.read_floats(*args.weight) : nullptr, args.options};
}

void check_host_targets(const losses::CrossEntropyInputs& inputs) {
  const int64_t classes = inputs.logits.columns;
  for (int64_t row = 0; row < inputs.logits.rows; ++row) {
    const int64_t target = inputs.target[row];
    TORCH_CHECK_INDEX((target >= 0 && target < classes) || target == inputs.options.ignore_index,
                      "onepass.", kName, ": target is ", target, " at token ", row,
                      ", expected a class from 0 to ", classes - 1, " or ignore_index, ",
                      inputs.options.ignore_index);
  }
}

// The loss, then the two tensors that backward needs.
std::tuple<Tensor, Tensor, Tensor> forward_kernel(const Tensor& input, const Tensor& target,
                                                  const OptionalTensor& weight,
                                                  int64_t ignore_index, c10::string_view reduction,
                                                  double label_smoothing, double z_loss,
                                                  std::optional<double> softcap, double logit_scale,
                                                  bool /*inplace_backward*/) {
  const Arguments args{
      input, target, weight,
      check_options(ignore_index, reduction, label_smoothing, z_loss, softcap, logit_scale)};
  check(args);
  Call call(input.device());
  const Result loss = call.result(args.loss_shape(), at::kFloat);
  const Result summaries = call.result({target.sym_numel(), kSummaryFloats}, at::kFloat);
  const Result normalizers = call.result({kNormalizerFloats}, at::kFloat);
  if (call.has_data()) {
    const losses::CrossEntropyInputs inputs = read_inputs(call, args);
    if (target.is_cpu()) {
      check_host_targets(inputs);
    }
    const losses::StateToWrite state{summaries.data<losses::RowSummary>(),
                                     normalizers.data<losses::Normalizers>()};
    call.run([&](const auto& context) {
      losses::cross_entropy_forward(context, inputs, loss.data<float>(), state);
    });
  }
  return {loss.tensor(), summaries.tensor(), normalizers.tensor()};
}

// In place it overwrites `input` with its gradient; otherwise it returns the gradient.
template <bool kInPlace>
std::conditional_t<kInPlace, void, Tensor> backward_kernel(
    const Tensor& input, const Tensor& grad_loss, const Tensor& summaries,
    const Tensor& normalizers, const Tensor& target, const OptionalTensor& weight,
    int64_t ignore_index, c10::string_view reduction, double label_smoothing, double z_loss,
    std::optional<double> softcap, double logit_scale) {
  const Arguments args{
      input, target, weight,
      check_options(ignore_index, reduction, label_smoothing, z_loss, softcap, logit_scale)};
  check(args);
  const auto check_floats = [&](const char* name, const Tensor& tensor, c10::SymIntArrayRef shape) {
    Argument(kName, name, tensor)
        .has_dtype({at::kFloat}, "float32")
        .is_on(input.device(), "input")
        .has_shape(tensor.sym_sizes().equals(shape), shape);
  };
  check_floats("grad_loss", grad_loss, args.loss_shape());
  check_floats("summaries", summaries, {target.sym_numel(), kSummaryFloats});
  check_floats("normalizers", normalizers, {kNormalizerFloats});

  Call call(input.device());
  const auto write_gradient = [&](const RowsView<void>& grad_logits) {
    const losses::CrossEntropyInputs inputs = read_inputs(call, args);
    const losses::StateToRead state{call.read_floats<losses::RowSummary>(summaries),
                                    call.read_floats<losses::Normalizers>(normalizers)};
    const losses::Upstream upstream = call.read_strided<1>(grad_loss.reshape(-1));
    call.run([&](const auto& context) {
      losses::cross_entropy_backward(context, inputs, state, upstream, grad_logits);
    });
  };
  if constexpr (kInPlace) {
    if (call.has_data()) {
      TORCH_CHECK_VALUE(has_writable_rows(input), "onepass.", kName, ": input has strides ",
                        input.strides(), ", expected separate rows of adjacent classes");
      write_gradient(Call::write_rows(input));
    }
  } else {
    const Result grad_logits = call.result(input.sym_sizes(), input.scalar_type());
    if (call.has_data()) {
      write_gradient(grad_logits.rows());
    }
    return grad_logits.tensor();
  }
}

#define ONEPASS_LABELS_AND_OPTIONS                                                          \
  "Tensor target, Tensor? weight, int ignore_index, str reduction, float label_smoothing, " \
  "float z_loss, float? softcap, float logit_scale"
#define ONEPASS_BACKWARD_INPUTS \
  "Tensor grad_loss, Tensor summaries, Tensor normalizers, " ONEPASS_LABELS_AND_OPTIONS

constexpr Operator<forward_kernel> kForward("cross_entropy",
                                            "(Tensor input, " ONEPASS_LABELS_AND_OPTIONS
                                            ", bool inplace_backward) -> (Tensor, Tensor, Tensor)");
constexpr Operator<backward_kernel<false>> kBackward("cross_entropy_backward",
                                                     "(Tensor input, " ONEPASS_BACKWARD_INPUTS
                                                     ") -> Tensor");
constexpr Operator<backward_kernel<true>> kBackwardInPlace(
    "cross_entropy_backward_", "(Tensor(a!) input, " ONEPASS_BACKWARD_INPUTS ") -> ()");

// Saved-tensor hooks, as in checkpointing, and traced graphs both skip the version check that would
// catch another user of overwritten logits.
bool is_safe_to_overwrite(const Tensor& logits) {
  return at::SavedTensorDefaultHooks::get_tls_state().stack.empty() &&
         !at::isTensorSubclassLike(logits) && has_writable_rows(logits);
}

struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
  static constexpr size_t kInputs = 10;

  static variable_list forward(AutogradContext* ctx, const Tensor& input, const Tensor& target,
                               const OptionalTensor& weight, int64_t ignore_index,
                               c10::string_view reduction, double label_smoothing, double z_loss,
                               std::optional<double> softcap, double logit_scale,
                               bool inplace_backward) {
    auto [loss, summaries, normalizers] =
        kForward.below_autograd(input, target, weight, ignore_index, reduction, label_smoothing,
                                z_loss, softcap, logit_scale, inplace_backward);
    ctx->save_for_backward({input, summaries, normalizers, target, weight.value_or(Tensor())});
    ctx->saved_data = {{"ignore_index", ignore_index},
                       {"reduction", reduction},
                       {"label_smoothing", label_smoothing},
                       {"z_loss", z_loss},
                       {"softcap", softcap},
                       {"logit_scale", logit_scale},
                       {"overwrite", inplace_backward && is_safe_to_overwrite(input)}};
    ctx->mark_non_differentiable({summaries, normalizers});
    ctx->set_materialize_grads(false);
    return {loss, summaries, normalizers};
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& upstream) {
    variable_list grads(kInputs);
    if (!upstream[0].defined()) {
      return grads;
    }
    const variable_list saved = ctx->get_saved_variables();
    const Tensor& logits = saved[0];
    auto& options = ctx->saved_data;
    const auto call = [&](const auto& op) {
      return op.from_backward(
          logits, upstream[0], saved[1], saved[2], saved[3], if_defined(saved[4]),
          options["ignore_index"].toInt(), options["reduction"].toStringView(),
          options["label_smoothing"].toDouble(), options["z_loss"].toDouble(),
          options["softcap"].toOptional<double>(), options["logit_scale"].toDouble());
    };
    if (options["overwrite"].toBool() && !c10::GradMode::is_enabled()) {
      call(kBackwardInPlace);
      grads[0] = logits.detach();
    } else {
      grads[0] = call(kBackward);
    }
    return grads;
  }
};

std::tuple<Tensor, Tensor, Tensor> autograd_kernel(const Tensor& input, const Tensor& target,
                                                   const OptionalTensor& weight,
                                                   int64_t ignore_index, c10::string_view reduction,
                                                   double label_smoothing, double z_loss,
                                                   std::optional<double> softcap,
                                                   double logit_scale, bool inplace_backward) {
  if (weight.has_value()) {
    Argument(kName, "weight", *weight).needs_no_gradient();
  }
  const variable_list outputs =
      CrossEntropy::apply(input, target, weight, ignore_index, reduction, label_smoothing, z_loss,
                          softcap, logit_scale, inplace_backward);
  return {outputs[0], outputs[1], outputs[2]};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define(library, autograd_kernel);
  kBackward.define_without_gradient(library);
  kBackwardInPlace.define_without_gradient(library);
}

Tensor cross_entropy(const Tensor& input, const Tensor& target,
                     const CrossEntropyOptions& options) {
  return std::get<0>(kForward(input, target, options.weight, options.ignore_index,
                              options.reduction, options.label_smoothing, options.z_loss,
                              options.softcap, options.logit_scale, options.inplace_backward));
}

}  // namespace onepass::ops
