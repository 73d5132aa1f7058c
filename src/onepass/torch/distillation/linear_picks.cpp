// A head's log-probabilities for several classes of each token, and for the rest together. It is
// behind losses.linear_topk_divergence and the wider forms of losses.linear_token_logprobs.
//
// The public operator is made of others, so that torch.compile records its choices as arguments.
#include <ATen/ops/sort.h>

#include <optional>

#include "onepass/distillation/fused_products.h"
#include "onepass/distillation/pick_steps.h"
#include "onepass/torch/autograd_node.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/distillation/row_head.h"
#include "onepass/torch/losses/shards.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {
namespace linear_picks_op {

struct Given {
  ONEPASS_FIELDS((Head, head), (Tensor, picks), (OptionalTensor, mask), (int64_t, ignore_index),
                 (double, temperature), (bool, has_rest),
                 // A teacher's classes may not repeat, and its padding has no probability.
                 (bool, is_teachers), (bool, return_stats), (Shard, shard));

  [[nodiscard]] const char* name() const {
    return is_teachers ? "losses.linear_topk_divergence" : "losses.linear_token_logprobs";
  }
  [[nodiscard]] const char* picks_name() const {
    return is_teachers ? "teacher_indices" : "target or support";
  }
  [[nodiscard]] KeptTokens kept_tokens() const { return {std::nullopt, mask}; }

  // The picks, and then the rest.
  [[nodiscard]] c10::SymDimVector result_shape() const {
    c10::SymDimVector shape(picks.sym_sizes());
    shape.back() += 1;
    return shape;
  }

  void check() const {
    check_head(name(), kStudentNames, head);
    Argument(name(), picks_name(), picks)
        .is_integer()
        .is_on(head.input.device(), "input")
        .has_shape(picks.dim() == head.input.dim() && picks.sym_size(-1) >= 1 &&
                       picks.sym_sizes().slice(0, picks.dim() - 1).equals(head.token_shape()),
                   "1 or more classes for each vector of input, which has shape ",
                   head.input.sym_sizes());
    kept_tokens().check(name(), head.token_shape(), head.input.device());
    check_temperature(name(), temperature);
  }
};

struct Arguments {
  ONEPASS_FIELDS((Given, given), (RowChoices, choices));

  [[nodiscard]] RowHeads checked_heads() const {
    given.check();
    return {given.name(),      given.head, nullptr, given.head.linear_weight.sym_size(0),
            given.temperature, choices};
  }

  [[nodiscard]] losses::Labels read_labels(Call& call, const RowHeads& heads) const {
    return given.kept_tokens().read(call, heads.tokens().expect_int(),
                                    given.shard.classes(heads.classes.expect_int()));
  }
};

// Each is empty unless it was asked for.
struct Statistics {
  ONEPASS_FIELDS((Tensor, entropy), (Tensor, mean_logit), (Tensor, log_sum_squares),
                 (Tensor, likeliest));
};

// `layout` is that of the shards.
struct PublicResults {
  ONEPASS_FIELDS((Tensor, logprobs), (Tensor, layout), (Statistics, statistics));
};

// The first three are those of losses::Picks.
struct ForBackward {
  ONEPASS_FIELDS((Tensor, sorted), (Tensor, places), (Tensor, picked_logits), (Tensor, rests),
                 (Tensor, kept));

  // Only forward writes through these pointers, to tensors that it has just made.
  [[nodiscard]] losses::Picks picks(const Given& given) const {
    return {given.picks.size(-1),
            sorted.const_data_ptr<int64_t>(),
            places.const_data_ptr<int64_t>(),
            const_cast<float*>(picked_logits.const_data_ptr<float>()),
            given.ignore_index,
            !given.is_teachers,
            given.has_rest};
  }
  [[nodiscard]] losses::RowSoftmaxSums* rest_sums() const {
    return static_cast<losses::RowSoftmaxSums*>(const_cast<void*>(rests.const_data_ptr()));
  }
};

struct Results {
  ONEPASS_FIELDS((PublicResults, shown), (ForBackward, found));
};

void check_host_picks(const Given& given, const losses::Picks& picks,
                      const losses::Labels& labels) {
  for (int64_t token = 0; given.picks.is_cpu() && token < labels.tokens; ++token) {
    for (int64_t pick = 0; pick < picks.count && !labels.is_ignored(token); ++pick) {
      const int64_t index = picks.classes[token * picks.count + pick];
      TORCH_CHECK_INDEX(!picks.is_wrong(labels, token, pick), "onepass.", given.name(), ": ",
                        given.picks_name(), " has ", index, labels.is_class(index) ? " twice" : "",
                        " at token ", token, ", expected ", picks.may_repeat ? "" : "different ",
                        "classes from 0 to ", labels.classes - 1, ", or -1 for padding");
    }
  }
}

std::vector<RankFact> facts_of(Call& call, const Given& given, const RowHeads& heads) {
  std::vector<RankFact> facts = heads.facts();
  if (given.shard.is_split() && !call.is_capturing()) {
    const losses::Labels each{.tokens = given.picks.numel(),
                              .targets = call.read_indices(given.picks)};
    facts.insert(facts.end(),
                 {{"classes to score", fingerprint_of(call, each, 0).targets, false},
                  {"values of ignore_index", static_cast<double>(given.ignore_index)},
                  {"values of support or renormalize", given.has_rest ? 1.0 : 0.0, false},
                  {"values of return_stats", given.return_stats ? 1.0 : 0.0}});
  }
  return facts;
}

void find_logprobs(Call& call, const Given& given, const RowPass& pass, const ShardedRows& shards,
                   const Results& results) {
  const auto run = [&](const auto& step) {
    call.run([&](const auto& context) { losses::run_row_step(context, step); });
  };
  const ForBackward& found = results.found;
  const losses::Picks picks = found.picks(given);
  const Result statistics = call.result_if(
      given.return_stats, {pass.rows(), kFloatsOf<losses::RowStatistics>}, at::kFloat);
  const auto in_product = [&](Call& own, const losses::RowTile& tile,
                              const losses::HeadOperands& operands) {
    own.run_on_gpu([&](const auto& context) {
      losses::pick_in_product(context, {tile, found.rest_sums()}, picks, operands);
    });
  };
  const auto from_logits = [&](const losses::RowTile& tile, const Tensor& logits) {
    if (given.return_stats) {
      losses::StatisticsProgram program{tile, statistics.data<losses::RowStatistics>()};
      program.tile.gradient = {};
      shards.run(program, statistics.tensor());
    }
    run(losses::TakePicks{{logits.size(0), tile, picks}, Call::write_rows(logits)});
    if (given.has_rest) {
      shards.run(losses::SoftmaxProgram{tile, found.rest_sums()}, found.rests);
    }
  };
  if (given.return_stats || !pass.for_each_fused_chunk(in_product)) {
    pass.for_each_chunk(from_logits);
  }
  if (given.shard.is_split()) {
    sum_over_ranks(given.shard.group, found.picked_logits);
  }
  run(losses::FinishPicks{{pass.rows(), pass.all_rows(), picks},
                          found.rest_sums(),
                          results.shown.logprobs.mutable_data_ptr<float>()});
  if (given.return_stats) {
    const auto& [entropy, mean_logit, log_sum_squares, likeliest] = results.shown.statistics;
    run(losses::FinishStatistics{{pass.rows()},
                                 {pass.all_rows(), statistics.data<losses::RowStatistics>()},
                                 entropy.mutable_data_ptr<float>(),
                                 mean_logit.mutable_data_ptr<float>(),
                                 log_sum_squares.mutable_data_ptr<float>(),
                                 likeliest.mutable_data_ptr<int64_t>()});
  }
}

Results forward_kernel(const Arguments& args) {
  const Given& given = args.given;
  const RowHeads heads = args.checked_heads();
  const at::Device device = given.head.input.device();
  Call call(device);
  const auto statistic = [&](at::ScalarType dtype) {
    return zeros(call, given.head.token_shape(), dtype, given.return_stats).tensor();
  };
  const c10::SymDimVector for_each_pick{heads.tokens(), given.picks.sym_size(-1)};
  ShardedRows shards(call, device, given.shard);
  // See FindPickCoefficients::is_kept.
  const bool can_keep = given.has_rest && args.choices.precision != at::kHalf;
  Results results{
      {call.result(given.result_shape(), at::kFloat).tensor(),
       shards.layout(),
       {statistic(at::kFloat), statistic(at::kFloat), statistic(at::kFloat), statistic(at::kLong)}},
      {call.result(for_each_pick, at::kLong).tensor(),
       call.result(for_each_pick, at::kLong).tensor(), zeros(call, for_each_pick).tensor(),
       zeros(call, {heads.tokens(), kFloatsOf<losses::RowSoftmaxSums>}).tensor(),
       heads.make_kept(call, can_keep).tensor()}};
  if (call.has_data()) {
    RowPass::check(heads, call);
    losses::Labels labels = args.read_labels(call, heads);
    shards.compare(call, RowFunction::kPicks, heads.classes.expect_int(), labels,
                   facts_of(call, given, heads));
    ForBackward& found = results.found;
    at::sort_out(found.sorted, found.places,
                 given.picks.to(at::kLong).reshape_symint(for_each_pick), std::optional(true), 1,
                 false);
    check_host_picks(given, found.picks(given), labels);
    results.shown.logprobs.fill_(given.is_teachers ? -kInfinity : 0);
    find_logprobs(call, given, RowPass(heads, labels, shards.shard(), found.kept), shards, results);
  }
  return results;
}

struct BackwardArguments {
  ONEPASS_FIELDS((Arguments, forward), (ForBackward, found), (Tensor, grad_logprobs),
                 (int64_t, needed));
};

ForBackward checked(const ForBackward& found, const Given& given, const SymInt& tokens) {
  const at::Device device = given.picks.device();
  const c10::SymDimVector shape{tokens, given.picks.sym_size(-1)};
  for (const Tensor& indices : {found.sorted, found.places}) {
    Argument(given.name(), "sorted or places", indices)
        .has_dtype({at::kLong}, "int64")
        .is_on(device, "input")
        .has_shape(indices.sym_sizes().equals(shape), c10::SymIntArrayRef(shape));
  }
  check_saved(given.name(), "picked_logits", found.picked_logits, shape, device);
  check_saved(given.name(), "rests", found.rests, {tokens, kFloatsOf<losses::RowSoftmaxSums>},
              device);
  Argument(given.name(), "kept", found.kept).has_dtype({at::kByte}, "uint8").is_on(device, "input");
  return {found.sorted.contiguous(), found.places.contiguous(), found.picked_logits.contiguous(),
          found.rests.contiguous(), found.kept.contiguous()};
}

LayerGradients backward_kernel(const BackwardArguments& args) {
  const Given& given = args.forward.given;
  const RowHeads heads = args.forward.checked_heads();
  const at::Device device = given.head.input.device();
  check_saved(given.name(), "grad_logprobs", args.grad_logprobs, given.result_shape(), device);
  const ForBackward found = checked(args.found, given, heads.tokens());
  Call call(device);
  LayerGradients gradients = LayerGradients::make(call, heads, args.needed);
  if (!call.has_data()) {
    return gradients;
  }
  const auto run = [&](const auto& step) {
    call.run([&](const auto& context) { losses::run_row_step(context, step); });
  };
  RowPass pass(heads, args.forward.read_labels(call, heads), given.shard, found.kept);
  const losses::Picks picks = found.picks(given);
  const Result entries = Call::result_like(found.picked_logits);
  run(losses::FindPickCoefficients{{pass.rows(), pass.all_rows(), picks},
                                   found.rest_sums(),
                                   call.read_floats(args.grad_logprobs),
                                   pass.keeps_gradient(),
                                   pass.coefficients(),
                                   entries.data<float>()});
  // What was kept has zeros for the picks. Their entries go there only while the products run,
  // which spares a copy of it.
  const auto place_in_kept = [&](const float* values) {
    if (pass.keeps_gradient()) {
      run(losses::PlacePicks{{pass.rows(), pass.kept_tile(), picks}, values, nullptr});
    }
  };
  place_in_kept(entries.data<float>());
  pass.multiply_out(gradients, [&](const RowPass::Missing& missing) {
    if (given.has_rest) {
      const losses::SoftmaxProgram program{missing.with_logits(), found.rest_sums()};
      call.run([&](const auto& context) {
        losses::run_rows(context, program, losses::Pass::kGradient);
      });
    } else {
      missing.gradient.zero_();
    }
    run(losses::PlacePicks{{missing.gradient.size(0), missing.tile, picks},
                           entries.data<float>(),
                           missing.row_scales});
  });
  place_in_kept(nullptr);
  return gradients;
}

constexpr Operator<forward_kernel> kForward("linear_picks_forward", Replay::kMissesHostValues);
constexpr Operator<backward_kernel> kBackward("linear_picks_backward", Replay::kMissesHostValues);

struct LinearPicks : Node<LinearPicks> {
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
  add_node<LinearPicks>(LayerGradients::of(args.given.head), results.shown.logprobs,
                        {std::move(saved), results.found});
  return results;
}

struct PublicArguments {
  ONEPASS_FIELDS((Given, given), (std::optional<int64_t>, max_workspace_bytes));
};

PublicResults public_kernel(const PublicArguments& args) {
  const Given& given = args.given;
  given.check();
  return kForward({given, RowChoices::make(given.name(), given.head, nullptr, given.kept_tokens(),
                                           args.max_workspace_bytes)})
      .shown;
}

constexpr Operator<public_kernel> kPublic("linear_picks");

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define<autograd_kernel>(library);
  kBackward.define_without_gradient(library);
  kPublic.define_composite(library);
}

}  // namespace linear_picks_op
}  // namespace
}  // namespace onepass::ops
