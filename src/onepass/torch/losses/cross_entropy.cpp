// losses.cross_entropy and losses.token_logprobs: checks, dispatch and autograd.
#include "onepass/losses/cross_entropy.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include "onepass/torch/autograd_node.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/losses/number_gradient.h"
#include "onepass/torch/losses/settings.h"
#include "onepass/torch/losses/shards.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {
namespace cross_entropy_op {

struct Targets {
  ONEPASS_FIELDS((Tensor, target), (OptionalTensor, weight), (OptionalTensor, numbers));
};

struct Arguments {
  ONEPASS_FIELDS((Tensor, input), (Targets, targets), (bool, inplace_backward),
                 (LossSettings, settings));
};

// `layout` is that of the shards.
struct Results {
  ONEPASS_FIELDS((LossAndEntropies, outputs), (Tensor, layout), (LossSummaries, found));
};

const char* name_of(const LossSettings& settings) {
  return settings.logprobs ? "losses.token_logprobs" : "losses.cross_entropy";
}

LossArguments check(const Tensor& input, const Targets& targets, const LossSettings& settings) {
  Argument(name_of(settings), "input", input)
      .is_float()
      .has_shape(input.dim() >= 1 && input.sym_size(-1) >= 1, "[..., classes], with 1 or more");
  const auto& [target, weight, numbers] = targets;
  return {name_of(settings), settings, input, input.sym_size(-1), target, weight, numbers};
}

Results forward_kernel(const Arguments& given) {
  const Tensor& input = given.input;
  LossSettings settings = given.settings;  // the shards may complete it
  const LossArguments args = check(input, given.targets, settings);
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
  return {{loss.tensor(), entropies.tensor()},
          shards.layout(),
          {summaries.tensor(), normalizers.tensor()}};
}

struct SavedLoss {
  ONEPASS_FIELDS((LossSummaries, found), (Targets, targets), (LossSettings, settings));
};

struct BackwardArguments {
  ONEPASS_FIELDS((Tensor, input), (LossUpstream, upstream), (SavedLoss, saved));
};

struct InPlaceArguments {
  ONEPASS_FIELDS((Written<Tensor>, input), (LossUpstream, upstream), (SavedLoss, saved));
};

// What the three backward kernels share. They find the gradient of the logits, the same in their
// place, and that of the numbers.
class Backward {
 public:
  Backward(const Tensor& input, const LossUpstream& upstream, const SavedLoss& saved)
      : input_(input),
        upstream_(upstream),
        saved_(saved),
        args_(check(input, saved.targets, saved.settings)) {
    args_.check_for_backward(saved.settings, upstream, saved.found);
  }

  // Calls `kernel(context, inputs, saved)`.
  template <typename Kernel>
  void run(Call& call, const Kernel& kernel) const {
    const losses::CrossEntropyInputs inputs{call.read_rows(input_), args_.read_labels(call),
                                            nullptr, saved_.settings.first_class};
    const losses::GradientInputs saved = args_.read_for_backward(call, upstream_, saved_.found);
    call.run([&](const auto& context) { kernel(context, inputs, saved); });
  }

  void write_gradient(Call& call, const RowsView<void>& grad_logits) const {
    run(call, [&](const auto& context, const auto& inputs, const auto& saved) {
      losses::cross_entropy_backward(context, inputs, saved, grad_logits);
    });
  }

 private:
  const Tensor& input_;
  const LossUpstream& upstream_;
  const SavedLoss& saved_;
  LossArguments args_;
};

Tensor backward_kernel(const BackwardArguments& args) {
  const Backward backward(args.input, args.upstream, args.saved);
  Call call(args.input.device());
  const Result grad_logits = call.result(args.input.sym_sizes(), args.input.scalar_type());
  if (call.has_data()) {
    backward.write_gradient(call, grad_logits.rows());
  }
  return grad_logits.tensor();
}

void in_place_kernel(const InPlaceArguments& args) {
  const Backward backward(args.input, args.upstream, args.saved);
  Call call(args.input.device());
  if (call.has_data()) {
    TORCH_CHECK_VALUE(has_writable_rows(args.input), "onepass.", name_of(args.saved.settings),
                      ": input has strides ", args.input.strides(),
                      ", expected separate rows of adjacent classes");
    backward.write_gradient(call, Call::write_rows(args.input));
  }
}

Tensor numbers_kernel(const BackwardArguments& args) {
  const Backward backward(args.input, args.upstream, args.saved);
  const auto& [found, targets, settings] = args.saved;
  Call call(args.input.device());
  TORCH_CHECK_TYPE(targets.numbers.has_value(), "onepass.", name_of(settings),
                   ": numbers is None, expected a tensor");
  const Result gradient = call.result({kGivenNumbers}, at::kFloat);
  if (call.has_data()) {
    const auto add_slopes = [&](losses::NumberSlopes* per_row) {
      backward.run(call, [&](const auto& context, const auto& inputs, const auto& saved) {
        losses::run_step(context, losses::AddNumberSlopes{inputs, saved, per_row});
      });
    };
    find_number_gradient(call, settings, *targets.numbers, targets.target.numel(), gradient,
                         add_slopes);
  }
  return gradient.tensor();
}

constexpr Operator<forward_kernel> kForward("cross_entropy");
constexpr Operator<backward_kernel> kBackward("cross_entropy_backward");
constexpr Operator<in_place_kernel> kBackwardInPlace("cross_entropy_backward_");
constexpr Operator<numbers_kernel> kNumbersBackward("cross_entropy_numbers_backward");

// Saved-tensor hooks, as in checkpointing, and traced graphs both skip the version check that would
// catch another user of overwritten logits.
bool is_safe_to_overwrite(const Tensor& logits) {
  return at::SavedTensorDefaultHooks::get_tls_state().stack.empty() &&
         !at::isTensorSubclassLike(logits) && has_writable_rows(logits);
}

struct CrossEntropy : Node<CrossEntropy> {
  struct Inputs {
    ONEPASS_FIELDS((Tensor, logits), (Tensor, numbers));
  };
  using Outputs = LossAndEntropies;
  struct Saved {
    ONEPASS_FIELDS((Tensor, logits), (SavedLoss, loss), (bool, overwrites));
  };

  static Inputs gradients(const Saved& saved, const Outputs& of_outputs,
                          const Needs<Inputs>& needs) {
    const LossUpstream upstream = LossUpstream::of(of_outputs, saved.loss.settings);
    Inputs found;
    if (!upstream.grad_loss.defined()) {
      return found;
    }
    // First, since the logits may be overwritten next.
    if (saved.loss.settings.learns_numbers) {
      found.numbers = kNumbersBackward.from_backward({saved.logits, upstream, saved.loss});
    }
    if (!needs(&Inputs::logits)) {
      return found;
    }
    if (saved.overwrites && !c10::GradMode::is_enabled()) {
      kBackwardInPlace.from_backward({saved.logits, upstream, saved.loss});
      found.logits = saved.logits.detach();
    } else {
      found.logits = kBackward.from_backward({saved.logits, upstream, saved.loss});
    }
    return found;
  }
};

Results autograd_kernel(const Arguments& args) {
  const auto& [input, targets, inplace_backward, settings] = args;
  if (targets.weight.has_value()) {
    Argument(name_of(settings), "weight", *targets.weight).needs_no_gradient();
  }
  if (targets.numbers.has_value() && !settings.learns_numbers) {
    Argument(name_of(settings), "numbers", *targets.numbers).needs_no_gradient();
  }
  Results results;
  {
    // Under torch.func the call comes here again for the outer graph, where `numbers` may require
    // a gradient after all. The error to raise is add_node's, which names the transform.
    const at::NoGradGuard no_grad;
    results = kForward.below_autograd(args);
  }
  add_node<CrossEntropy>({.logits = input, .numbers = targets.numbers.value_or(Tensor())},
                         results.outputs,
                         {.logits = input,
                          .loss = {results.found, targets, settings.with_layout(results.layout)},
                          .overwrites = inplace_backward && is_safe_to_overwrite(input)},
                         UnusedOutput::kUndefined);
  return results;
}

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define<autograd_kernel>(library);
  kBackward.define_without_gradient(library);
  kBackwardInPlace.define_without_gradient(library);
  kNumbersBackward.define_without_gradient(library);
}

}  // namespace cross_entropy_op
}  // namespace

Tensor cross_entropy(const Tensor& input, const Tensor& target,
                     const CrossEntropyOptions& options) {
  return cross_entropy_op::kForward({.input = input,
                                     .targets = {target, options.loss.weight},
                                     .inplace_backward = options.inplace_backward,
                                     .settings = LossSettings::of(options.loss)})
      .outputs.loss;
}

TokenLogprobs token_logprobs(const Tensor& input, const Tensor& target,
                             const LogprobOptions& options) {
  const LossAndEntropies outputs =
      cross_entropy_op::kForward(
          {.input = input, .targets = {target}, .settings = LossSettings::of(options)})
          .outputs;
  return {outputs.loss, options.return_entropy ? outputs.entropies : Tensor()};
}

}  // namespace onepass::ops
