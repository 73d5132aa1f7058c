// losses.linear_cross_entropy and losses.linear_token_logprobs: checks, dispatch and autograd.
//
// The public operator is made of others, so that torch.compile records its choices as arguments.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/full.h>

#include <optional>
#include <type_traits>
#include <utility>

#include "onepass/torch/autograd_node.h"
#include "onepass/torch/build.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/losses/head_arguments.h"
#include "onepass/torch/losses/head_count.h"
#include "onepass/torch/losses/head_cross_entropy.h"
#include "onepass/torch/losses/head_factored.h"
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
namespace linear_cross_entropy_op {

// What the public operator decided. Each pass makes the plan from these again. Its own numbers are
// minima and maxima of sizes, and as inputs of a backward graph they would turn into guards when
// torch.compile takes that graph from its cache.
struct Choices {
  ONEPASS_FIELDS((Tensor, count), (at::ScalarType, precision), (int64_t, wanted),
                 (SymInt, rows),  // the kept tokens, or all of them where their count is not known
                 (bool, copies_weight), (std::optional<int64_t>, max_workspace_bytes),
                 (bool, is_fused));
};

struct Arguments {
  ONEPASS_FIELDS((HeadArguments, head), (Choices, choices), (LossSettings, settings));

  [[nodiscard]] HeadPlan plan() const {
    return plan_head(
        {choices.rows, head.input.sym_size(-1), head.linear_weight.sym_size(0),
         static_cast<int64_t>(at::elementSize(choices.precision)), choices.copies_weight, true,
         choices.is_fused},
        head.target.sym_numel(), Wanted::from_bits(choices.wanted),
        {.is_per_token = settings.reduction == "none",
         .is_sharded = settings.is_sharded(),
         .learns_numbers = settings.learns_numbers,
         .has_entropies = settings.has_entropies(),
         .can_be_factored = !settings.softcap.has_value() || settings.label_smoothing == 0},
        choices.max_workspace_bytes);
  }

  [[nodiscard]] HeadInputs read(Call& call, const LossArguments& args, const HeadPlan& plan,
                                const Tensor& kept) const {
    return {{head.input, head.linear_weight, head.linear_bias.value_or(Tensor()), choices.precision,
             choices.is_fused},
            head.read_labels(call, args),
            head.rows(choices.count, args),
            static_cast<Strategy>(plan.strategy.expect_int()),
            plan.room.expect_int(),
            kept,
            Wanted::from_bits(choices.wanted),
            settings.group};
  }

  // `first_class` may have come from the other ranks.
  [[nodiscard]] HeadLabels labels(const HeadInputs& inputs, int64_t first_class) const {
    return {inputs.labels, first_class, choices.precision, head.weight.value_or(Tensor())};
  }
};

// `layout` is that of the shards. The last two are the statistics: TokenCounts and LossDetails.
// With entropies, the last has each token's TokenDetails instead.
struct PublicResults {
  ONEPASS_FIELDS((LossAndEntropies, outputs), (Tensor, layout), (Tensor, counts),
                 (Tensor, details));
};

struct ForBackward {
  ONEPASS_FIELDS((LossSummaries, loss), (Tensor, kept));
};

struct Results {
  ONEPASS_FIELDS((PublicResults, shown), (ForBackward, found));
};

Results forward_kernel(const Arguments& given) {
  const HeadArguments& head = given.head;
  LossSettings settings = given.settings;  // the shards may complete it
  const LossArguments args = head.check(settings);
  Call call(head.input.device());
  const Result loss = call.result(args.loss_shape(), at::kFloat);
  const Result entropies = call.result_if(settings.has_entropies(), args.token_shape(), at::kFloat);
  const Result counts = call.result_if(settings.has_statistics(), {2}, at::kLong);
  c10::SymDimVector details_shape(settings.has_entropies() ? args.token_shape()
                                                           : c10::SymDimVector());
  details_shape.emplace_back(2);
  const Result details = call.result_if(settings.detailed, details_shape, at::kFloat);
  const Result summaries = call.result(args.summaries_shape(), at::kFloat);
  const Result normalizers = call.result({kNormalizerFloats}, at::kFloat);
  const HeadPlan plan = given.plan();
  const Result kept = call.result({plan.kept_bytes.max(0) + kSpareBytes}, at::kByte);
  const ShardExchange shards(call, settings, head.linear_weight.sym_size(0), summaries);
  if (call.has_data()) {
    TORCH_CHECK(!call.is_capturing() || head.target.numel() == 0 ||
                    given.choices.count.item<int64_t>() == kUnknownCount,
                "onepass.", HeadArguments::name(settings),
                ": a CUDA graph must capture the whole operator");
    HeadInputs inputs = given.read(call, args, plan, kept.tensor());
    shards.compare(call, args, inputs.labels,
                   {head.input.size(-1), inputs.rows.count, inputs.planned.input});
    args.check_host_values(inputs.labels);
    auto* units = normalizers.data<losses::Normalizers>();
    const losses::LossOutputs outputs{
        loss.data<float>(),
        summaries.data<losses::RowSummary>(),
        chooses_unit(inputs.strategy) ? nullptr : units,
        entropies.data<float>(),
        counts.data<losses::TokenCounts>(),
        settings.has_statistics() ? details.data<losses::LossDetails>() : nullptr,
        settings.has_entropies() ? details.data<losses::TokenDetails>() : nullptr};
    const auto finish = [&] {
      shards.exchange(call, inputs.labels);
      call.run([&](const auto& context) { losses::finish_loss(context, inputs.labels, outputs); });
    };
    const HeadLabels labels = given.labels(inputs, settings.first_class);
    if (is_factored(inputs.strategy)) {
      factored_forward(inputs, labels, {shards.own_summaries(), outputs.summaries, units}, finish);
    } else {
      head_forward(inputs, CrossEntropyForward(labels, shards.own_summaries(), units));
      finish();
    }
  }
  return {{{loss.tensor(), entropies.tensor()}, shards.layout(), counts.tensor(), details.tensor()},
          {{summaries.tensor(), normalizers.tensor()}, kept.tensor()}};
}

struct BackwardArguments {
  ONEPASS_FIELDS((Arguments, forward),
                 (int64_t, needed),  // those of the wanted gradients that this backward asks for
                 (LossUpstream, upstream), (ForBackward, found));
};

// Those that are not needed are empty.
struct Gradients {
  ONEPASS_FIELDS((Tensor, input), (Tensor, linear_weight), (Tensor, linear_bias),
                 (Tensor, numbers));
};

Gradients backward_kernel(const BackwardArguments& given) {
  const HeadArguments& head = given.forward.head;
  const Choices& choices = given.forward.choices;
  const LossSettings& settings = given.forward.settings;
  const Tensor& input = head.input;
  const char* name = HeadArguments::name(settings);
  const LossArguments args = head.check(settings);
  args.check_for_backward(settings, given.upstream, given.found.loss);
  Argument(name, "kept", given.found.kept)
      .has_dtype({at::kByte}, "uint8")
      .is_on(input.device(), "input");
  TORCH_CHECK_VALUE((given.needed & ~choices.wanted) == 0, "onepass.", name,
                    ": backward needs a gradient that forward was not asked for");

  Call call(input.device());
  const Wanted needs = Wanted::from_bits(given.needed);
  const auto result_like = [&](bool is_needed, const Tensor& tensor) {
    return call.result_if(is_needed, tensor.sym_sizes(), tensor.scalar_type()).tensor();
  };
  const Tensor of_input = result_like(needs.input, input);
  const Tensor of_weight = result_like(needs.weight, head.linear_weight);
  const Tensor of_bias =
      result_like(needs.bias && head.linear_bias.has_value(), head.linear_bias.value_or(input));
  const Result of_numbers = call.result_if(settings.learns_numbers, {kGivenNumbers}, at::kFloat);
  if (call.has_data()) {
    const losses::GradientInputs saved =
        args.read_for_backward(call, given.upstream, given.found.loss);
    const HeadInputs inputs =
        given.forward.read(call, args, given.forward.plan(), given.found.kept.contiguous());
    const HeadLabels labels = given.forward.labels(inputs, settings.first_class);
    const HeadGradients gradients{
        needs.input ? of_input.view({head.target.numel(), input.size(-1)}) : Tensor(),
        needs.weight ? of_weight : Tensor(), of_bias.numel() > 0 ? of_bias : Tensor()};
    const auto differentiate = [&](losses::NumberSlopes* number_slopes) {
      CrossEntropyBackward objective(labels, saved, number_slopes);
      head_backward(inputs, objective, gradients);
    };
    if (is_factored(inputs.strategy)) {
      factored_backward(inputs, labels, saved, gradients);
    } else if (settings.learns_numbers && head.numbers.has_value()) {
      find_number_gradient(call, settings, *head.numbers, inputs.rows.count, of_numbers,
                           differentiate);
    } else {
      differentiate(nullptr);
    }
  }
  return {of_input, of_weight, of_bias, of_numbers.tensor()};
}

constexpr Operator<forward_kernel> kForward("linear_cross_entropy_forward",
                                            Replay::kMissesHostValues);
constexpr Operator<backward_kernel> kBackward("linear_cross_entropy_backward",
                                              Replay::kMissesHostValues);

struct LinearCrossEntropy : Node<LinearCrossEntropy> {
  using Inputs = Gradients;
  using Outputs = LossAndEntropies;
  struct Saved {
    ONEPASS_FIELDS((Arguments, forward), (ForBackward, found));
  };

  static Inputs gradients(Saved saved, const Outputs& of_outputs, const Needs<Inputs>& needs) {
    const LossUpstream upstream = LossUpstream::of(of_outputs, saved.forward.settings);
    if (!upstream.grad_loss.defined()) {
      return {};
    }
    const Wanted needed{needs(&Inputs::input), needs(&Inputs::linear_weight),
                        needs(&Inputs::linear_bias)};
    return kBackward.from_backward(
        {std::move(saved.forward), needed.bits(), upstream, std::move(saved.found)});
  }
};

Results with_node(const Arguments& args, Results results) {
  const auto& [head, choices, settings] = args;
  add_node<LinearCrossEntropy>(
      {head.input, head.linear_weight, head.linear_bias.value_or(Tensor()),
       settings.learns_numbers ? head.numbers.value_or(Tensor()) : Tensor()},
      results.shown.outputs,
      {{head, choices, settings.with_layout(results.shown.layout)}, results.found},
      UnusedOutput::kUndefined);
  return results;
}

Results autograd_kernel(const Arguments& args) {
  return with_node(args, kForward.below_autograd(args));
}

// A pass that is thrown away must not be seen: by other ranks, by a graph, or by a mode or subclass
// that follows the operators.
bool may_guess_count(const HeadArguments& head, const LossSettings& settings) {
  bool is_plain = head.input.is_cuda() && !settings.is_sharded();
  for_each_leaf(head, [&]<typename Leaf>(const Leaf& leaf) {
    if constexpr (std::is_same_v<Leaf, Tensor>) {
      is_plain = is_plain && !at::isTensorSubclassLike(leaf);
    } else if constexpr (std::is_same_v<Leaf, OptionalTensor>) {
      is_plain = is_plain && !(leaf.has_value() && at::isTensorSubclassLike(*leaf));
    }
  });
  return is_plain && head.target.numel() > 0 && !Call(head.input.device()).is_capturing();
}

// `arguments_for` takes a result of count_rows. The results are the same whatever is guessed.
Results forward_with_guess(const HeadArguments& head, const LossSettings& settings,
                           const auto& arguments_for) {
  Call call(head.input.device());
  const PendingCount pending(call, head.input, head.target, head.token_weight,
                             settings.ignore_index, head.shift);
  const int64_t positions = head.target.numel();
  FullBatchForecast& forecast = FullBatchForecast::of(head.linear_weight);
  if (forecast.expects_full()) {
    const Arguments guessed = arguments_for(as_count(positions));
    Results results = kForward.below_autograd(guessed);
    if (pending.wait() == positions) {
      return with_node(guessed, std::move(results));
    }
  }
  const int64_t rows = pending.wait();
  forecast.observe(rows == positions);
  return kForward(arguments_for(as_count(rows)));
}

struct PublicArguments {
  ONEPASS_FIELDS((HeadArguments, head), (std::optional<int64_t>, max_workspace_bytes),
                 (LossSettings, settings));
};

PublicResults public_kernel(const PublicArguments& given) {
  const LossSettings& settings = given.settings;
  const std::optional<int64_t> max_workspace_bytes = given.max_workspace_bytes;
  const char* name = HeadArguments::name(settings);
  HeadArguments head = given.head;
  const Tensor& input = given.head.input;
  for (const auto& [argument, tensor] :
       {std::pair{"weight", head.weight},
        {"token_weight", head.token_weight},
        {"normalizer", head.normalizer},
        {"numbers", settings.learns_numbers ? std::nullopt : head.numbers}}) {
    if (tensor.has_value()) {
      Argument(name, argument, *tensor).needs_no_gradient();
    }
  }
  const OptionalTensor& normalizer = given.head.normalizer;
  if (normalizer.has_value() && input.defined() && input.is_cuda() && normalizer->is_cpu()) {
    head.normalizer = normalizer->to(input.device(), normalizer->scalar_type(), true);
  }
  const LossArguments args = head.check(settings);
  const at::ScalarType precision =
      product_precision(name, input, "linear_weight", head.linear_weight);
  if (max_workspace_bytes.has_value()) {
    const SymInt least = least_workspace(input.sym_size(-1));
    TORCH_CHECK_VALUE(least <= *max_workspace_bytes, "onepass.", name, ": max_workspace_bytes is ",
                      *max_workspace_bytes, ", expected at least ", least, " for this hidden size");
  }

  const Wanted wanted =
      c10::GradMode::is_enabled()
          ? Wanted{input.requires_grad(), head.linear_weight.requires_grad(),
                   head.linear_bias.has_value() && head.linear_bias->requires_grad()}
          : Wanted{};
  const bool is_fused = precision == at::kBFloat16 && has_fused_head(input.device());
  const auto arguments_for = [&](const Tensor& count) {
    const SymInt rows = is_traced(count) ? head.target.sym_numel() : head.rows(count, args).count;
    const Choices choices{.count = count,
                          .precision = precision,
                          .wanted = wanted.bits(),
                          .rows = rows,
                          .copies_weight = !is_operand(head.linear_weight, precision, is_fused),
                          .max_workspace_bytes = max_workspace_bytes,
                          .is_fused = is_fused};
    return Arguments{head, choices, settings};
  };
  if (may_guess_count(head, settings)) {
    return forward_with_guess(head, settings, arguments_for).shown;
  }
  const Tensor count =
      count_rows(input, head.target, head.token_weight, settings.ignore_index, head.shift);
  return kForward(arguments_for(count)).shown;
}

constexpr Operator<public_kernel> kPublic("linear_cross_entropy");

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define<autograd_kernel>(library);
  kBackward.define_without_gradient(library);
  kPublic.define_composite(library);
}

}  // namespace linear_cross_entropy_op
}  // namespace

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
  const HeadArguments head{.input = input,
                           .linear_weight = linear_weight,
                           .linear_bias = options.head.linear_bias,
                           .target = target,
                           .weight = options.loss.weight,
                           .token_weight = options.token_weight,
                           .normalizer = normalizer,
                           .shift = options.head.shift};
  const auto [outputs, layout, counts, details] =
      linear_cross_entropy_op::kPublic({head, options.head.max_workspace_bytes, settings});
  if (!options.return_stats) {
    return {outputs.loss, {}, {}, {}, {}};
  }
  return {.loss = outputs.loss,
          .tokens = counts[0],
          .correct = counts[1],
          .entropy = details[0],
          .z_loss = details[1]};
}

TokenLogprobs linear_token_logprobs(const Tensor& input, const Tensor& linear_weight,
                                    const Tensor& target, const LinearLogprobOptions& options) {
  const HeadArguments head{.input = input,
                           .linear_weight = linear_weight,
                           .linear_bias = options.head.linear_bias,
                           .target = target,
                           .shift = options.head.shift};
  const LossAndEntropies outputs =
      linear_cross_entropy_op::kPublic(
          {head, options.head.max_workspace_bytes, LossSettings::of(options.logprob)})
          .outputs;
  return {outputs.loss, options.logprob.return_entropy ? outputs.entropies : Tensor()};
}

}  // namespace onepass::ops
