// losses.divergence: checks, dispatch and autograd.
#include "onepass/distillation/row_steps.h"
#include "onepass/torch/autograd_node.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/distillation/row_arguments.h"
#include "onepass/torch/distillation/row_shards.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {
namespace divergence_op {

struct Arguments {
  ONEPASS_FIELDS((Tensor, input), (Tensor, teacher_input), (OptionalTensor, mask),
                 (DivergenceSettings, settings),
                 (std::string, function),  // the public one, for errors
                 (Shard, shard));

  [[nodiscard]] c10::SymIntArrayRef token_shape() const {
    return input.sym_sizes().slice(0, input.dim() - 1);
  }
  [[nodiscard]] c10::SymIntArrayRef loss_shape() const {
    return settings.is_per_token() ? token_shape() : c10::SymIntArrayRef{};
  }
  [[nodiscard]] KeptTokens kept() const { return {std::nullopt, mask}; }

  void check() const {
    const char* op = function.c_str();
    Argument(op, "input", input)
        .is_float()
        .has_shape(input.dim() >= 1 && input.sym_size(-1) >= 1, "[..., classes], with 1 or more");
    Argument(op, "teacher_input", teacher_input)
        .is_float()
        .is_on(input.device(), "input")
        .has_shape(teacher_input.sym_sizes().equals(input.sym_sizes()), input.sym_sizes(),
                   " like input. If the vocabularies differ only in padding, slice that off");
    kept().check(op, token_shape(), input.device());
    settings.check(op, input.device());
  }

  [[nodiscard]] losses::RowTile read(Call& call) const {
    const losses::Levels levels(0, 1, static_cast<float>(settings.temperature));
    const int64_t tokens = product_of(token_shape()).expect_int();
    losses::RowTile tile{.student = call.read_rows(input),
                         .teacher = call.read_rows(teacher_input),
                         .student_levels = levels,
                         .teacher_levels = levels,
                         .labels = kept().read(call, tokens, input.size(-1)),
                         .may_drop_rows = mask.has_value()};
    settings.complete(call, tile.labels);
    return tile;
  }
};

struct Results {
  ONEPASS_FIELDS((Tensor, loss), (Tensor, layout), (DivergenceFindings, found));
};

Results forward_kernel(const Arguments& args) {
  args.check();
  const at::Device device = args.input.device();
  Call call(device);
  const Result loss = zeros(call, args.loss_shape());
  const auto found = DivergenceFindings::make(call, product_of(args.token_shape()));
  ShardedRows shards(call, device, args.shard);
  if (call.has_data()) {
    losses::RowTile tile = args.read(call);
    shards.compare(call, RowFunction::kDivergence, args.input.size(-1), tile.labels,
                   {{"values of beta", args.settings.beta},
                    {"values of temperature", args.settings.temperature}});
    const losses::DivergenceProgram program = found.program(call, tile, args.settings.options());
    if (tile.labels.tokens > 0) {
      shards.run(program, found.softmaxes, found.sums);
    }
    const losses::FinishDivergence finish{{tile.labels.tokens},
                                          program,
                                          loss.data<float>(),
                                          nullptr,
                                          found.on_tokens.mutable_data_ptr<float>()};
    call.run([&](const auto& context) { losses::run_row_step(context, finish); });
  }
  return {loss.tensor(), shards.layout(), found};
}

struct SavedDivergence {
  ONEPASS_FIELDS((Arguments, forward), (DivergenceFindings, found));
};

struct BackwardArguments {
  ONEPASS_FIELDS((SavedDivergence, saved), (Tensor, grad_loss));
};

Tensor backward_kernel(const BackwardArguments& given) {
  const auto& [args, found] = given.saved;
  args.check();
  const at::Device device = args.input.device();
  check_saved(args.function.c_str(), "grad_loss", given.grad_loss, args.loss_shape(), device);
  found.check(args.function.c_str(), product_of(args.token_shape()), device);
  Call call(device);
  const Result gradient = call.result(args.input.sym_sizes(), args.input.scalar_type());
  if (call.has_data() && args.input.numel() > 0) {
    losses::DivergenceProgram program =
        found.program(call, args.read(call), args.settings.options());
    const int64_t rows = program.tile.labels.tokens;
    const losses::Upstream upstream{call.read_strided<1>(given.grad_loss.reshape(-1))};
    const float* on_tokens = call.read_floats(found.on_tokens);
    call.run([&](const auto& context) {
      auto* coefficients = context.scratch.template array<float>(2 * rows);
      losses::run_row_step(
          context, losses::FindDivergenceCoefficients{
                       {rows}, program, upstream, on_tokens, {coefficients, coefficients + rows}});
      program.tile.gradient = gradient.rows();
      program.tile.factors = coefficients;
      losses::run_rows(context, program, losses::Pass::kGradient);
    });
  }
  return gradient.tensor();
}

constexpr Operator<forward_kernel> kForward("divergence");
constexpr Operator<backward_kernel> kBackward("divergence_backward");

struct Divergence : Node<Divergence> {
  using Inputs = Tensor;
  using Outputs = Tensor;
  using Saved = SavedDivergence;

  static Inputs gradients(const Saved& saved, const Tensor& upstream,
                          const Needs<Inputs>& /*needs*/) {
    return kBackward.from_backward({saved, upstream});
  }
};

Results autograd_kernel(const Arguments& args) {
  args.check();
  Argument(args.function.c_str(), "teacher_input", args.teacher_input).needs_no_gradient();
  Results results = kForward.below_autograd(args);
  add_node<Divergence>(args.input, results.loss, {args, results.found});
  return results;
}

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define<autograd_kernel>(library);
  kBackward.define_without_gradient(library);
}

}  // namespace divergence_op
}  // namespace
}  // namespace onepass::ops
