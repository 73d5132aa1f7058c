// losses.linear_cross_entropy and losses.linear_token_logprobs: checks, dispatch and autograd.
//
// The public operator is made of others, so that torch.compile records its choices as arguments.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/full.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <tuple>

#include "onepass/torch/checks.h"
#include "onepass/torch/losses/head_arguments.h"
#include "onepass/torch/losses/head_passes.h"
#include "onepass/torch/losses/head_plan.h"
#include "onepass/torch/losses/head_products.h"
#include "onepass/torch/losses/head_rows.h"
#include "onepass/torch/losses/number_gradient.h"
#include "onepass/torch/losses/settings.h"
#include "onepass/torch/losses/shards.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {

using at::Tensor;
using c10::SymInt;

// torch.compile adds a guard on a size unless it can see that it is never 0 or 1.
constexpr int64_t kSpareBytes = 16;

// Whether the count is missing, or would be frozen into a graph. A mode that only watches, as
// selective checkpointing does, must not change the plan: a recomputation may run without it.
bool is_traced(const Tensor& count) {
  using c10::impl::TorchDispatchModeKey;
  return !(count.key_set() & at::kTensorSubclassLike).empty() ||
         c10::impl::TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::PROXY).has_value();
}

// What the public operator decided. Each pass makes the plan from these again. Its own numbers are
// minima and maxima of sizes, and as inputs of a backward graph they would turn into guards when
// torch.compile takes that graph from its cache.
struct Choices {
  Tensor count;
  at::ScalarType precision;
  int64_t wanted;
  SymInt rows;  // the kept tokens, or all of them where their count is not known
  bool copies_weight;
  std::optional<int64_t> max_workspace_bytes;

  [[nodiscard]] HeadPlan plan(const HeadArguments& head, const LossSettings& settings) const {
    return plan_head(
        {rows, head.input.sym_size(-1), head.linear_weight.sym_size(0),
         static_cast<int64_t>(at::elementSize(precision)), copies_weight},
        head.target.sym_numel(), Wanted::from_bits(wanted),
        settings.reduction == "none" || settings.is_sharded() || settings.learns_numbers,
        max_workspace_bytes);
  }
};

HeadInputs read_head(Call& call, const HeadArguments& head, const LossArguments& args,
                     const Choices& choices, const HeadPlan& plan, const Tensor& kept) {
  return {head.input,
          head.linear_weight,
          head.linear_bias.value_or(Tensor()),
          head.read_labels(call, args),
          head.rows(choices.count, args),
          choices.precision,
          static_cast<Strategy>(plan.strategy.expect_int()),
          plan.room.expect_int(),
          kept,
          Wanted::from_bits(choices.wanted)};
}

#define ONEPASS_HEAD_SCHEMA                                                                  \
  "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, Tensor? weight, " \
  "Tensor? token_weight, Tensor? normalizer, Tensor? numbers, int shift, "
#define ONEPASS_HEAD_PARAMETERS                                                               \
  const Tensor &input, const Tensor &linear_weight, const OptionalTensor &linear_bias,        \
      const Tensor &target, const OptionalTensor &weight, const OptionalTensor &token_weight, \
      const OptionalTensor &normalizer, const OptionalTensor &numbers, int64_t shift
#define ONEPASS_HEAD_ARGUMENTS \
  input, linear_weight, linear_bias, target, weight, token_weight, normalizer, numbers, shift
#define ONEPASS_CHOICES_SCHEMA                                                        \
  "Tensor count, ScalarType precision, int wanted, SymInt rows, bool copies_weight, " \
  "int? max_workspace_bytes, "
#define ONEPASS_CHOICES_PARAMETERS                                                                \
  const Tensor &count, at::ScalarType precision, int64_t wanted, SymInt rows, bool copies_weight, \
      std::optional<int64_t> max_workspace_bytes
#define ONEPASS_CHOICES_ARGUMENTS \
  count, precision, wanted, std::move(rows), copies_weight, max_workspace_bytes

// The loss, the entropies, the shards' layout, the two kinds of statistics, and then what backward
// needs: the summaries, the normalizers and the kept bytes.
template <typename... Settings>
variable_list forward_kernel(ONEPASS_HEAD_PARAMETERS, ONEPASS_CHOICES_PARAMETERS,
                             Settings... pack) {
  const HeadArguments head{ONEPASS_HEAD_ARGUMENTS};
  const Choices choices{ONEPASS_CHOICES_ARGUMENTS};
  LossSettings settings{std::move(pack)...};
  const LossArguments args = head.check(settings);
  Call call(input.device());
  const Result loss = call.result(args.loss_shape(), at::kFloat);
  const Result entropies = call.result_if(settings.has_entropies(), args.token_shape(), at::kFloat);
  const Result counts = call.result_if(settings.has_statistics(), {2}, at::kLong);
  const Result details = call.result_if(settings.has_statistics(), {2}, at::kFloat);
  const Result summaries = call.result(args.summaries_shape(), at::kFloat);
  const Result normalizers = call.result({kNormalizerFloats}, at::kFloat);
  const HeadPlan plan = choices.plan(head, settings);
  const Result kept = call.result({plan.kept_bytes.max(0) + kSpareBytes}, at::kByte);
  const ShardExchange shards(call, settings, linear_weight.sym_size(0), summaries);
  if (call.has_data()) {
    TORCH_CHECK(
        !call.is_capturing() || target.numel() == 0 || count.item<int64_t>() == kUnknownCount,
        "onepass.", HeadArguments::name(settings),
        ": a CUDA graph must capture the whole operator");
    HeadInputs inputs = read_head(call, head, args, choices, plan, kept.tensor());
    shards.compare(call, args, inputs.labels,
                   {input.size(-1), inputs.rows.count, inputs.planned.input});
    args.check_host_values(inputs.labels);
    auto* units = normalizers.data<losses::Normalizers>();
    head_forward(inputs, settings, shards.own_summaries(), units);
    shards.exchange(call, inputs.labels);
    const losses::LossOutputs outputs{loss.data<float>(),
                                      summaries.data<losses::RowSummary>(),
                                      inputs.strategy == Strategy::kKeepLogits ? units : nullptr,
                                      entropies.data<float>(),
                                      counts.data<losses::TokenCounts>(),
                                      details.data<losses::LossDetails>()};
    call.run([&](const auto& context) { losses::finish_loss(context, inputs.labels, outputs); });
  }
  return {loss.tensor(),    entropies.tensor(), shards.layout(),      counts.tensor(),
          details.tensor(), summaries.tensor(), normalizers.tensor(), kept.tensor()};
}

// `needed` is those of the wanted gradients that this backward asks for. The others are empty.
// The last result is the gradient of the numbers.
template <typename... Settings>
std::tuple<Tensor, Tensor, Tensor, Tensor> backward_kernel(
    ONEPASS_HEAD_PARAMETERS, ONEPASS_CHOICES_PARAMETERS, int64_t needed, const Tensor& grad_loss,
    const OptionalTensor& grad_entropy, const Tensor& summaries, const Tensor& normalizers,
    const Tensor& kept, Settings... pack) {
  const HeadArguments head{ONEPASS_HEAD_ARGUMENTS};
  const Choices choices{ONEPASS_CHOICES_ARGUMENTS};
  const LossSettings settings{std::move(pack)...};
  const char* name = HeadArguments::name(settings);
  const LossArguments args = head.check(settings);
  args.check_for_backward(settings, grad_loss, grad_entropy);
  check_saved(name, "summaries", summaries, args.summaries_shape(), input.device());
  check_saved(name, "normalizers", normalizers, {kNormalizerFloats}, input.device());
  Argument(name, "kept", kept).has_dtype({at::kByte}, "uint8").is_on(input.device(), "input");
  TORCH_CHECK_VALUE((needed & ~wanted) == 0, "onepass.", name,
                    ": backward needs a gradient that forward was not asked for");

  Call call(input.device());
  const Wanted needs = Wanted::from_bits(needed);
  const auto result_like = [&](bool is_needed, const Tensor& tensor) {
    return call.result_if(is_needed, tensor.sym_sizes(), tensor.scalar_type()).tensor();
  };
  const Tensor of_input = result_like(needs.input, input);
  const Tensor of_weight = result_like(needs.weight, linear_weight);
  const Tensor of_bias =
      result_like(needs.bias && linear_bias.has_value(), linear_bias.value_or(input));
  const Result of_numbers = call.result_if(settings.learns_numbers, {kGivenNumbers}, at::kFloat);
  if (call.has_data()) {
    const losses::GradientInputs saved{call.read_floats<losses::RowSummary>(summaries),
                                       call.read_floats<losses::Normalizers>(normalizers),
                                       args.read_upstream(call, grad_loss, grad_entropy)};
    const HeadPlan plan = choices.plan(head, settings);
    const HeadInputs inputs = read_head(call, head, args, choices, plan, kept.contiguous());
    const auto differentiate = [&](losses::NumberSlopes* number_slopes) {
      head_backward(inputs, settings, saved,
                    {needs.input ? of_input.view({target.numel(), input.size(-1)}) : Tensor(),
                     needs.weight ? of_weight : Tensor(), of_bias.numel() > 0 ? of_bias : Tensor(),
                     number_slopes});
    };
    if (settings.learns_numbers && numbers.has_value()) {
      find_number_gradient(call, settings, *numbers, inputs.rows.count, of_numbers, differentiate);
    } else {
      differentiate(nullptr);
    }
  }
  return {of_input, of_weight, of_bias, of_numbers.tensor()};
}

constexpr Operator<forward_kernel<ONEPASS_LOSS_TYPES>> kForward(
    "linear_cross_entropy_forward",
    "(" ONEPASS_HEAD_SCHEMA ONEPASS_CHOICES_SCHEMA ONEPASS_LOSS_SCHEMA ") -> Tensor[]",
    Replay::kMissesHostValues);
constexpr Operator<backward_kernel<ONEPASS_LOSS_TYPES>> kBackward(
    "linear_cross_entropy_backward",
    "(" ONEPASS_HEAD_SCHEMA ONEPASS_CHOICES_SCHEMA
    "int needed, Tensor grad_loss, Tensor? grad_entropy, Tensor summaries, Tensor normalizers, "
    "Tensor kept, " ONEPASS_LOSS_SCHEMA ") -> (Tensor, Tensor, Tensor, Tensor)",
    Replay::kMissesHostValues);

struct LinearCrossEntropy : torch::autograd::Function<LinearCrossEntropy> {
  static constexpr size_t kInputs = 11;

  static variable_list forward(AutogradContext* ctx, ONEPASS_HEAD_PARAMETERS,
                               const Choices& choices, const LossSettings& settings) {
    variable_list out =
        settings.pass_to([](const auto&... args) { return kForward.below_autograd(args...); },
                         ONEPASS_HEAD_ARGUMENTS, choices.count, choices.precision, choices.wanted,
                         choices.rows, choices.copies_weight, choices.max_workspace_bytes);
    ctx->save_for_backward({input, linear_weight, linear_bias.value_or(Tensor()), target,
                            weight.value_or(Tensor()), token_weight.value_or(Tensor()),
                            normalizer.value_or(Tensor()), choices.count, out[5], out[6], out[7],
                            numbers.value_or(Tensor())});
    ctx->saved_data = {{"shift", shift},
                       {"precision", choices.precision},
                       {"wanted", choices.wanted},
                       {"rows", choices.rows},
                       {"copies_weight", choices.copies_weight},
                       {"max_workspace_bytes", choices.max_workspace_bytes},
                       {"settings", settings.with_layout(out[2]).as_tuple()}};
    ctx->mark_non_differentiable({out.begin() + (settings.has_entropies() ? 2 : 1), out.end()});
    ctx->set_materialize_grads(false);
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& upstream) {
    auto& data = ctx->saved_data;
    const LossSettings settings = LossSettings::from(data["settings"]);
    const UpstreamTensors of(upstream[0], upstream[1], settings);
    variable_list grads(kInputs);
    if (!of.loss.defined()) {
      return grads;
    }
    const variable_list saved = ctx->get_saved_variables();
    const Wanted needs{ctx->needs_input_grad(0), ctx->needs_input_grad(1),
                       saved[2].defined() && ctx->needs_input_grad(2)};
    const auto [of_input, of_weight, of_bias, of_numbers] = settings.pass_to(
        [](const auto&... args) { return kBackward.from_backward(args...); }, saved[0], saved[1],
        if_defined(saved[2]), saved[3], if_defined(saved[4]), if_defined(saved[5]),
        if_defined(saved[6]), if_defined(saved[11]), data["shift"].toInt(), saved[7],
        data["precision"].toScalarType(), data["wanted"].toInt(), data["rows"].toSymInt(),
        data["copies_weight"].toBool(), data["max_workspace_bytes"].toOptional<int64_t>(),
        needs.bits(), of.loss, of.entropy, saved[8], saved[9], saved[10]);
    grads[0] = needs.input ? of_input : Tensor();
    grads[1] = needs.weight ? of_weight : Tensor();
    grads[2] = needs.bias ? of_bias : Tensor();
    grads[7] = settings.learns_numbers ? of_numbers : Tensor();
    return grads;
  }
};

template <typename... Settings>
variable_list autograd_kernel(ONEPASS_HEAD_PARAMETERS, ONEPASS_CHOICES_PARAMETERS,
                              Settings... pack) {
  return LinearCrossEntropy::apply(ONEPASS_HEAD_ARGUMENTS, Choices{ONEPASS_CHOICES_ARGUMENTS},
                                   LossSettings{std::move(pack)...});
}

// The first five results of forward_kernel.
template <typename... Settings>
variable_list public_kernel(ONEPASS_HEAD_PARAMETERS, std::optional<int64_t> max_workspace_bytes,
                            Settings... pack) {
  const LossSettings settings{std::move(pack)...};
  const char* name = HeadArguments::name(settings);
  HeadArguments head{ONEPASS_HEAD_ARGUMENTS};
  for (const auto& [argument, tensor] :
       {std::pair{"weight", weight},
        {"token_weight", token_weight},
        {"normalizer", normalizer},
        {"numbers", settings.learns_numbers ? std::nullopt : numbers}}) {
    if (tensor.has_value()) {
      Argument(name, argument, *tensor).needs_no_gradient();
    }
  }
  if (normalizer.has_value() && input.defined() && input.is_cuda() && normalizer->is_cpu()) {
    head.normalizer = normalizer->to(input.device(), normalizer->scalar_type(), true);
  }
  const LossArguments args = head.check(settings);
  const at::ScalarType precision = head.precision(settings);
  if (max_workspace_bytes.has_value()) {
    const SymInt least = least_workspace(input.sym_size(-1));
    TORCH_CHECK_VALUE(least <= *max_workspace_bytes, "onepass.", name, ": max_workspace_bytes is ",
                      *max_workspace_bytes, ", expected at least ", least, " for this hidden size");
  }

  const Tensor count = count_rows(input, target, token_weight, settings.ignore_index, shift);
  const SymInt rows = is_traced(count) ? target.sym_numel() : head.rows(count, args).count;
  const Wanted wanted = c10::GradMode::is_enabled()
                            ? Wanted{input.requires_grad(), linear_weight.requires_grad(),
                                     linear_bias.has_value() && linear_bias->requires_grad()}
                            : Wanted{};
  variable_list out =
      settings.pass_to(kForward, input, linear_weight, linear_bias, target, weight, token_weight,
                       head.normalizer, numbers, shift, count, precision, wanted.bits(), rows,
                       !is_operand(linear_weight, precision), max_workspace_bytes);
  out.resize(5);
  return out;
}

constexpr Operator<public_kernel<ONEPASS_LOSS_TYPES>> kPublic(
    "linear_cross_entropy",
    "(" ONEPASS_HEAD_SCHEMA "int? max_workspace_bytes, " ONEPASS_LOSS_SCHEMA ") -> Tensor[]");

}  // namespace

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define(library, autograd_kernel<ONEPASS_LOSS_TYPES>);
  kBackward.define_without_gradient(library);
  kPublic.define_composite(library);
}

LinearLoss linear_cross_entropy(const Tensor& input, const Tensor& linear_weight,
                                const Tensor& target, const LinearCrossEntropyOptions& options) {
  LossSettings settings = LossSettings::of(options.loss);
  settings.detailed = options.return_stats;
  OptionalTensor normalizer;
  if (options.normalizer.has_value()) {
    const auto [number, tensor] = number_or_tensor(*options.normalizer, 0.0);
    normalizer =
        tensor.has_value() ? *tensor : at::full({}, number, input.options().dtype(at::kFloat));
  }
  const variable_list out =
      settings.pass_to(kPublic, input, linear_weight, options.head.linear_bias, target,
                       options.loss.weight, options.token_weight, normalizer, OptionalTensor(),
                       options.head.shift, options.head.max_workspace_bytes);
  return options.return_stats ? LinearLoss{out[0], out[3][0], out[3][1], out[4][0], out[4][1]}
                              : LinearLoss{out[0], {}, {}, {}, {}};
}

TokenLogprobs linear_token_logprobs(const Tensor& input, const Tensor& linear_weight,
                                    const Tensor& target, const LinearLogprobOptions& options) {
  const auto& [logprob, head] = options;
  const OptionalTensor none;
  const variable_list out = LossSettings::of(logprob).pass_to(
      kPublic, input, linear_weight, head.linear_bias, target, none, none, none, none, head.shift,
      head.max_workspace_bytes);
  return {out[0], logprob.return_entropy ? out[1] : Tensor()};
}

}  // namespace onepass::ops
