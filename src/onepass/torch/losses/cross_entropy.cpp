// losses.cross_entropy and losses.token_logprobs: checks, dispatch and autograd.
#include "onepass/losses/cross_entropy.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include <tuple>

#include "onepass/torch/checks.h"
#include "onepass/torch/losses/number_gradient.h"
#include "onepass/torch/losses/settings.h"
#include "onepass/torch/losses/shards.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {

using at::Tensor;

// The loss, the entropies, the shards' layout, and then the two tensors that backward needs.
using Outputs = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

const char* name_of(const LossSettings& settings) {
  return settings.logprobs ? "losses.token_logprobs" : "losses.cross_entropy";
}

LossArguments check(const Tensor& input, const Tensor& target, const OptionalTensor& weight,
                    const OptionalTensor& numbers, const LossSettings& settings) {
  Argument(name_of(settings), "input", input)
      .is_float()
      .has_shape(input.dim() >= 1 && input.sym_size(-1) >= 1, "[..., classes], with 1 or more");
  return {name_of(settings), settings, input, input.sym_size(-1), target, weight, numbers};
}

template <typename... Settings>
Outputs forward_kernel(const Tensor& input, const Tensor& target, const OptionalTensor& weight,
                       const OptionalTensor& numbers, bool /*inplace_backward*/, Settings... pack) {
  LossSettings settings{std::move(pack)...};
  const LossArguments args = check(input, target, weight, numbers, settings);
  Call call(input.device());
  const Result loss = call.result(args.loss_shape(), at::kFloat);
  const Result entropies = call.result_if(settings.has_entropies(), args.token_shape(), at::kFloat);
  const Result summaries = call.result(args.summaries_shape(), at::kFloat);
  const Result normalizers = call.result({kNormalizerFloats}, at::kFloat);
  const ShardExchange shards(call, settings, input.sym_size(-1), summaries);
  if (call.has_data()) {
    losses::Labels labels = args.read_labels(call);
    shards.compare(call, args, labels);
    args.check_host_values(labels);
    const losses::CrossEntropyInputs inputs{call.read_rows(input), labels, nullptr,
                                            settings.first_class};
    const losses::LossOutputs outputs{loss.data<float>(), summaries.data<losses::RowSummary>(),
                                      normalizers.data<losses::Normalizers>(),
                                      entropies.data<float>()};
    if (settings.is_sharded()) {
      call.run([&](const auto& context) {
        losses::summarize_tile(context, inputs, true, shards.own_summaries());
      });
      shards.exchange(call, labels);
      call.run([&](const auto& context) { losses::finish_loss(context, inputs.labels, outputs); });
    } else {
      call.run(
          [&](const auto& context) { losses::cross_entropy_forward(context, inputs, outputs); });
    }
  }
  return {loss.tensor(), entropies.tensor(), shards.layout(), summaries.tensor(),
          normalizers.tensor()};
}

#define ONEPASS_BACKWARD_SCHEMA                                                                   \
  "Tensor grad_loss, Tensor? grad_entropy, Tensor summaries, Tensor normalizers, Tensor target, " \
  "Tensor? weight, Tensor? numbers, " ONEPASS_LOSS_SCHEMA

// What a backward operator finds: the gradient of the logits, the same in their place, or that of
// the numbers.
enum class Finds : uint8_t { kLogits, kLogitsInPlace, kNumbers };

template <Finds kFinds, typename... Settings>
std::conditional_t<kFinds == Finds::kLogitsInPlace, void, Tensor> backward_kernel(
    const Tensor& input, const Tensor& grad_loss, const OptionalTensor& grad_entropy,
    const Tensor& summaries, const Tensor& normalizers, const Tensor& target,
    const OptionalTensor& weight, const OptionalTensor& numbers, Settings... pack) {
  const LossSettings settings{std::move(pack)...};
  const char* name = name_of(settings);
  const LossArguments args = check(input, target, weight, numbers, settings);
  args.check_for_backward(settings, grad_loss, grad_entropy);
  check_saved(name, "summaries", summaries, args.summaries_shape(), input.device());
  check_saved(name, "normalizers", normalizers, {kNormalizerFloats}, input.device());

  Call call(input.device());
  const auto run = [&](const auto& kernel) {
    const losses::CrossEntropyInputs inputs{call.read_rows(input), args.read_labels(call), nullptr,
                                            settings.first_class};
    const losses::GradientInputs saved{call.read_floats<losses::RowSummary>(summaries),
                                       call.read_floats<losses::Normalizers>(normalizers),
                                       args.read_upstream(call, grad_loss, grad_entropy)};
    call.run([&](const auto& context) { kernel(context, inputs, saved); });
  };
  [[maybe_unused]] const auto write_gradient = [&](const RowsView<void>& grad_logits) {
    run([&](const auto& context, const auto& inputs, const auto& saved) {
      losses::cross_entropy_backward(context, inputs, saved, grad_logits);
    });
  };
  if constexpr (kFinds == Finds::kLogitsInPlace) {
    if (call.has_data()) {
      TORCH_CHECK_VALUE(has_writable_rows(input), "onepass.", name, ": input has strides ",
                        input.strides(), ", expected separate rows of adjacent classes");
      write_gradient(Call::write_rows(input));
    }
  } else if constexpr (kFinds == Finds::kLogits) {
    const Result grad_logits = call.result(input.sym_sizes(), input.scalar_type());
    if (call.has_data()) {
      write_gradient(grad_logits.rows());
    }
    return grad_logits.tensor();
  } else {
    TORCH_CHECK_TYPE(numbers.has_value(), "onepass.", name, ": numbers is None, expected a tensor");
    const Result gradient = call.result({kGivenNumbers}, at::kFloat);
    if (call.has_data()) {
      find_number_gradient(call, settings, *numbers, target.numel(), gradient, [&](auto* per_row) {
        run([&](const auto& context, const auto& inputs, const auto& saved) {
          losses::run_step(context, losses::AddNumberSlopes{inputs, saved, per_row});
        });
      });
    }
    return gradient.tensor();
  }
}

constexpr Operator<forward_kernel<ONEPASS_LOSS_TYPES>> kForward(
    "cross_entropy",
    "(Tensor input, Tensor target, Tensor? weight, Tensor? numbers, "
    "bool inplace_backward, " ONEPASS_LOSS_SCHEMA ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
constexpr Operator<backward_kernel<Finds::kLogits, ONEPASS_LOSS_TYPES>> kBackward(
    "cross_entropy_backward", "(Tensor input, " ONEPASS_BACKWARD_SCHEMA ") -> Tensor");
constexpr Operator<backward_kernel<Finds::kLogitsInPlace, ONEPASS_LOSS_TYPES>> kBackwardInPlace(
    "cross_entropy_backward_", "(Tensor(a!) input, " ONEPASS_BACKWARD_SCHEMA ") -> ()");
constexpr Operator<backward_kernel<Finds::kNumbers, ONEPASS_LOSS_TYPES>> kNumbersBackward(
    "cross_entropy_numbers_backward", "(Tensor input, " ONEPASS_BACKWARD_SCHEMA ") -> Tensor");

// Saved-tensor hooks, as in checkpointing, and traced graphs both skip the version check that would
// catch another user of overwritten logits.
bool is_safe_to_overwrite(const Tensor& logits) {
  return at::SavedTensorDefaultHooks::get_tls_state().stack.empty() &&
         !at::isTensorSubclassLike(logits) && has_writable_rows(logits);
}

struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
  static constexpr size_t kInputs = 6;

  static variable_list forward(AutogradContext* ctx, const Tensor& input, const Tensor& target,
                               const OptionalTensor& weight, const OptionalTensor& numbers,
                               bool inplace_backward, const LossSettings& settings) {
    auto [loss, entropies, layout, summaries, normalizers] =
        settings.pass_to([](const auto&... args) { return kForward.below_autograd(args...); },
                         input, target, weight, numbers, inplace_backward);
    ctx->save_for_backward({input, summaries, normalizers, target, weight.value_or(Tensor()),
                            numbers.value_or(Tensor())});
    ctx->saved_data = {{"settings", settings.with_layout(layout).as_tuple()},
                       {"overwrite", inplace_backward && is_safe_to_overwrite(input)}};
    ctx->mark_non_differentiable(
        {summaries, normalizers, settings.has_entropies() ? layout : entropies});
    ctx->set_materialize_grads(false);
    return {loss, entropies, layout, summaries, normalizers};
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& upstream) {
    const LossSettings settings = LossSettings::from(ctx->saved_data["settings"]);
    const UpstreamTensors of(upstream[0], upstream[1], settings);
    variable_list grads(kInputs);
    if (!of.loss.defined()) {
      return grads;
    }
    const variable_list saved = ctx->get_saved_variables();
    const Tensor& logits = saved[0];
    const auto call = [&](const auto& op) {
      return settings.pass_to([&](const auto&... args) { return op.from_backward(args...); },
                              logits, of.loss, of.entropy, saved[1], saved[2], saved[3],
                              if_defined(saved[4]), if_defined(saved[5]));
    };
    // First, since the logits may be overwritten next.
    if (settings.learns_numbers) {
      grads[3] = call(kNumbersBackward);
    }
    if (!ctx->needs_input_grad(0)) {
      return grads;
    }
    if (ctx->saved_data["overwrite"].toBool() && !c10::GradMode::is_enabled()) {
      call(kBackwardInPlace);
      grads[0] = logits.detach();
    } else {
      grads[0] = call(kBackward);
    }
    return grads;
  }
};

template <typename... Settings>
Outputs autograd_kernel(const Tensor& input, const Tensor& target, const OptionalTensor& weight,
                        const OptionalTensor& numbers, bool inplace_backward, Settings... pack) {
  const LossSettings settings{std::move(pack)...};
  if (weight.has_value()) {
    Argument(name_of(settings), "weight", *weight).needs_no_gradient();
  }
  if (numbers.has_value() && !settings.learns_numbers) {
    Argument(name_of(settings), "numbers", *numbers).needs_no_gradient();
  }
  const variable_list out =
      CrossEntropy::apply(input, target, weight, numbers, inplace_backward, settings);
  return {out[0], out[1], out[2], out[3], out[4]};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define(library, autograd_kernel<ONEPASS_LOSS_TYPES>);
  kBackward.define_without_gradient(library);
  kBackwardInPlace.define_without_gradient(library);
  kNumbersBackward.define_without_gradient(library);
}

Tensor cross_entropy(const Tensor& input, const Tensor& target,
                     const CrossEntropyOptions& options) {
  return std::get<0>(LossSettings::of(options.loss)
                         .pass_to(kForward, input, target, options.loss.weight, OptionalTensor(),
                                  options.inplace_backward));
}

TokenLogprobs token_logprobs(const Tensor& input, const Tensor& target,
                             const LogprobOptions& options) {
  const Outputs out = LossSettings::of(options).pass_to(kForward, input, target, OptionalTensor(),
                                                        OptionalTensor(), false);
  return {std::get<0>(out), options.return_entropy ? std::get<1>(out) : Tensor()};
}

}  // namespace onepass::ops
