// losses.linear_divergence: checks, dispatch and autograd.
//
// The public operator is made of others, so that torch.compile records its choices as arguments.
#include <optional>

#include "onepass/distillation/fused_products.h"
#include "onepass/torch/autograd_node.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/distillation/row_head.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {
namespace linear_divergence_op {

constexpr const char* kName = "losses.linear_divergence";

// A Head, under names of its own.
struct TeacherHead {
  ONEPASS_FIELDS((Tensor, teacher_input), (Tensor, teacher_weight), (OptionalTensor, teacher_bias),
                 (std::optional<double>, teacher_softcap), (double, teacher_logit_scale));

  [[nodiscard]] Head as_head() const {
    return {teacher_input, teacher_weight, teacher_bias, teacher_softcap, teacher_logit_scale};
  }
};

struct Given {
  ONEPASS_FIELDS((Head, student), (TeacherHead, teacher), (KeptTokens, kept_tokens),
                 (DivergenceSettings, settings), (std::optional<int64_t>, classes),
                 (double, cross_entropy_weight), (bool, return_entropy), (Shard, shard));

  [[nodiscard]] c10::SymIntArrayRef loss_shape() const {
    return settings.is_per_token() ? student.token_shape() : c10::SymIntArrayRef{};
  }

  const Given& check() const {  // NOLINT(modernize-use-nodiscard)
    const at::Device device = student.input.device();
    check_head(kName, kStudentNames, student);
    check_head(kName, kTeacherNames, teacher.as_head());
    Argument(kName, "teacher_input", teacher.teacher_input)
        .is_on(device, "input")
        .has_shape(teacher.as_head().token_shape().equals(student.token_shape()),
                   "a vector for each of input's, which has shape ", student.input.sym_sizes());
    check_classes();
    kept_tokens.check(kName, student.token_shape(), device);
    settings.check(kName, device);
    check_number(kName, "cross_entropy_weight", cross_entropy_weight, cross_entropy_weight >= 0,
                 "a finite number, 0 or more");
    TORCH_CHECK_VALUE(cross_entropy_weight == 0 || kept_tokens.target.has_value(), "onepass.",
                      kName, ": target is None, expected the labels for cross_entropy_weight");
    return *this;
  }

 private:
  void check_classes() const {
    const SymInt own = student.linear_weight.sym_size(0);
    const SymInt teachers = teacher.teacher_weight.sym_size(0);
    if (classes.has_value()) {
      TORCH_CHECK_VALUE(*classes >= 1 && own >= *classes && teachers >= *classes, "onepass.", kName,
                        ": classes is ", *classes, ", expected 1 or more, and no more than the ",
                        own, " rows of linear_weight or the ", teachers, " of teacher_weight");
      return;
    }
    TORCH_CHECK_VALUE(own == teachers, "onepass.", kName, ": linear_weight has ", own,
                      " classes and teacher_weight has ", teachers,
                      ", expected the same vocabulary. If the models share a tokenizer and differ "
                      "only in padding, pass its size as `classes`");
  }
};

struct Arguments {
  ONEPASS_FIELDS((Given, given), (RowChoices, choices));
};

// What both passes start from.
struct Work {
  const Given& given;
  Head teacher;
  RowHeads heads;

  explicit Work(const Arguments& args)
      : given(args.given.check()),
        teacher(given.teacher.as_head()),
        heads{kName,
              given.student,
              &teacher,
              given.classes.has_value() ? *given.classes : given.student.linear_weight.sym_size(0),
              given.settings.temperature,
              args.choices} {}

  [[nodiscard]] losses::Labels read_labels(Call& call) const {
    losses::Labels labels = given.kept_tokens.read(call, heads.tokens().expect_int(),
                                                   given.shard.classes(heads.classes.expect_int()));
    given.settings.complete(call, labels);
    return labels;
  }

  [[nodiscard]] losses::DivergenceOptions options() const {
    losses::DivergenceOptions options = given.settings.options();
    options.on_cross_entropy = static_cast<float>(given.cross_entropy_weight);
    options.finds_entropy = given.return_entropy;
    options.has_roomy_units = heads.choices.precision == at::kHalf;
    return options;
  }
};

// `layout` is that of the shards.
struct PublicResults {
  ONEPASS_FIELDS((Tensor, loss), (Tensor, entropies), (Tensor, layout));
};

struct ForBackward {
  ONEPASS_FIELDS((DivergenceFindings, rows), (Tensor, kept));
};

struct Results {
  ONEPASS_FIELDS((PublicResults, shown), (ForBackward, found));
};

void sum_rows(const RowPass& pass, const ShardedRows& shards, losses::DivergenceProgram program,
              const DivergenceFindings& found) {
  const auto in_products = [&](Call& call, const losses::RowTile& tile, const auto& operands) {
    program.tile = tile;
    call.run_on_gpu([&](const auto& context) {
      losses::sum_divergence_in_products(context, program, operands[0], operands[1]);
    });
  };
  if (program.options.on_cross_entropy == 0 && pass.for_each_fused_pair(in_products)) {
    return;
  }
  pass.for_each_chunk([&](const losses::RowTile& tile, const Tensor& /*logits*/) {
    program.tile = tile;
    shards.run(program, found.softmaxes, found.sums);
  });
}

Results forward_kernel(const Arguments& args) {
  const Work work(args);
  const Given& given = args.given;
  const at::Device device = given.student.input.device();
  Call call(device);
  const Result loss = zeros(call, given.loss_shape());
  const Result entropies =
      zeros(call, given.student.token_shape(), at::kFloat, given.return_entropy);
  const auto found = DivergenceFindings::make(call, work.heads.tokens());
  const Result kept = work.heads.make_kept(call, true);
  ShardedRows shards(call, device, given.shard);
  if (call.has_data()) {
    RowPass::check(work.heads, call);
    losses::Labels labels = work.read_labels(call);
    std::vector<RankFact> facts = work.heads.facts();
    facts.insert(facts.end(), {{"values of beta", given.settings.beta},
                               {"values of cross_entropy_weight", given.cross_entropy_weight},
                               {"values of return_entropy", given.return_entropy ? 1.0 : 0.0}});
    shards.compare(call, RowFunction::kLinearDivergence, work.heads.classes.expect_int(), labels,
                   facts);
    given.kept_tokens.check_host_values(kName, labels);

    const RowPass pass(work.heads, labels, shards.shard(), kept.tensor());
    const losses::FinishDivergence finish{{pass.rows()},
                                          found.program(call, pass.all_rows(), work.options()),
                                          loss.data<float>(),
                                          entropies.data<float>(),
                                          found.on_tokens.mutable_data_ptr<float>()};
    sum_rows(pass, shards, finish.program, found);
    call.run([&](const auto& context) { losses::run_row_step(context, finish); });
  }
  return {{loss.tensor(), entropies.tensor(), shards.layout()}, {found, kept.tensor()}};
}

struct BackwardArguments {
  ONEPASS_FIELDS((Arguments, forward), (ForBackward, found), (Tensor, grad_loss),
                 (int64_t, needed));
};

LayerGradients backward_kernel(const BackwardArguments& args) {
  const Work work(args.forward);
  const at::Device device = work.given.student.input.device();
  check_saved(kName, "grad_loss", args.grad_loss, work.given.loss_shape(), device);
  args.found.rows.check(kName, work.heads.tokens(), device);
  Argument(kName, "kept", args.found.kept).has_dtype({at::kByte}, "uint8").is_on(device, "input");
  Call call(device);
  LayerGradients gradients = LayerGradients::make(call, work.heads, args.needed);
  if (call.has_data()) {
    RowPass pass(work.heads, work.read_labels(call), work.given.shard,
                 args.found.kept.contiguous());
    losses::DivergenceProgram program =
        args.found.rows.program(call, pass.all_rows(), work.options());
    const losses::FindDivergenceCoefficients find{
        {pass.rows()},
        program,
        {call.read_strided<1>(args.grad_loss.reshape(-1))},
        call.read_floats(args.found.rows.on_tokens),
        pass.coefficients()};
    call.run([&](const auto& context) { losses::run_row_step(context, find); });
    pass.multiply_out(gradients, [&](const RowPass::Missing& missing) {
      if (missing.operands) {
        program.tile = missing.tile;
        Call of_tile(device);
        const std::array operands = missing.operands(of_tile);
        of_tile.run_on_gpu([&](const auto& context) {
          losses::differentiate_products(context, program, operands[0], operands[1]);
        });
        return;
      }
      program.tile = missing.with_logits();
      call.run([&](const auto& context) {
        losses::run_rows(context, program, losses::Pass::kGradient);
      });
    });
  }
  return gradients;
}

constexpr Operator<forward_kernel> kForward("linear_divergence_forward", Replay::kMissesHostValues);
constexpr Operator<backward_kernel> kBackward("linear_divergence_backward",
                                              Replay::kMissesHostValues);

struct LinearDivergence : Node<LinearDivergence> {
  using Inputs = LayerGradients;
  using Outputs = Tensor;
  struct Saved {
    ONEPASS_FIELDS((Arguments, forward), (ForBackward, found));
  };

  static Inputs gradients(const Saved& saved, const Tensor& upstream, const Needs<Inputs>& needs) {
    return kBackward.from_backward(
        {saved.forward, saved.found, upstream, LayerGradients::needed(needs)});
  }
};

Results autograd_kernel(const Arguments& args) {
  Results results = kForward.below_autograd(args);
  Arguments saved = args;
  saved.given.shard = args.given.shard.with_layout(results.shown.layout);
  add_node<LinearDivergence>(LayerGradients::of(args.given.student), results.shown.loss,
                             {std::move(saved), results.found});
  return results;
}

struct PublicArguments {
  ONEPASS_FIELDS((Given, given), (std::optional<int64_t>, max_workspace_bytes));
};

PublicResults public_kernel(const PublicArguments& args) {
  const Given& given = args.given;
  given.check();
  const Head teacher = given.teacher.as_head();
  check_needs_no_gradient(kName, kTeacherNames, teacher);
  return kForward({given, RowChoices::make(kName, given.student, &teacher, given.kept_tokens,
                                           args.max_workspace_bytes)})
      .shown;
}

constexpr Operator<public_kernel> kPublic("linear_divergence");

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define<autograd_kernel>(library);
  kBackward.define_without_gradient(library);
  kPublic.define_composite(library);
}

}  // namespace linear_divergence_op
}  // namespace
}  // namespace onepass::ops
