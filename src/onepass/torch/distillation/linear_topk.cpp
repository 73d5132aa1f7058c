// losses.linear_topk: checks and dispatch.
//
// The public operator is made of others, so that torch.compile records its choices as arguments.
#include <ATen/TensorOperators.h>

#include <algorithm>
#include <optional>

#include "onepass/distillation/fused_products.h"
#include "onepass/distillation/top_classes.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/distillation/row_head.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {
namespace linear_topk_op {

constexpr const char* kName = "losses.linear_topk";

struct Given {
  ONEPASS_FIELDS((Head, head), (int64_t, k), (OptionalTensor, mask), (double, temperature),
                 (Shard, shard));

  [[nodiscard]] KeptTokens kept_tokens() const { return {std::nullopt, mask}; }

  void check() const {
    check_head(kName, kStudentNames, head);
    TORCH_CHECK_VALUE(k >= 1 && k <= losses::kMostTopClasses, "onepass.", kName, ": k is ", k,
                      ", expected 1 to ", losses::kMostTopClasses);
    kept_tokens().check(kName, head.token_shape(), head.input.device());
    check_temperature(kName, temperature);
  }
};

struct Arguments {
  ONEPASS_FIELDS((Given, given), (RowChoices, choices));
};

// `layout` is that of the shards.
struct Results {
  ONEPASS_FIELDS((Tensor, logprobs), (Tensor, indices), (Tensor, layout));
};

// The arrays of losses::TopClasses, each with a row for each token.
struct Found {
  Tensor levels, classes, sums;

  [[nodiscard]] Tensor max() const { return sums.narrow(1, 0, 1); }
  [[nodiscard]] Tensor sum() const { return sums.narrow(1, 1, 1); }
};

void merge_ranks(const std::string& group, float gain, const Found& own) {
  const int64_t ranks = count_ranks(group);
  const auto gathered = [&](const Tensor& part) {
    const Tensor all = part.new_empty({ranks * part.size(0), part.size(1)});
    gather_from_ranks(group, all, part);
    return all.view({ranks, part.size(0), part.size(1)}).transpose(0, 1);
  };
  const Tensor classes = gathered(own.classes).flatten(1);
  // A small shard's padding must come after even a class at -inf.
  const Tensor levels = gathered(own.levels).flatten(1);
  const Tensor keys = levels.clamp_min(-kLargestFinite).masked_fill_(classes < 0, -kInfinity);
  const Tensor order = keys.argsort(true, 1, true).narrow(1, 0, own.levels.size(1));
  own.levels.copy_(levels.gather(1, order));
  own.classes.copy_(classes.gather(1, order));
  const Tensor sums = gathered(own.sums);
  const Tensor maxima = sums.select(2, 0);
  own.max().copy_(maxima.amax(1, true));
  own.sum().copy_((((maxima - own.max()) * gain).exp() * sums.select(2, 1)).sum(1, true));
}

void find_in_tiles(const RowPass& pass, losses::TopClasses top) {
  // Each of a row's tiles sorts its top classes again, so for many of those the tiles are wide.
  const int64_t most_rows = std::clamp((1 << 18) / top.count, 512, 2048);
  pass.for_each_tile(most_rows, [&](const losses::RowTile& placed, Tile tile, LogitProduct& product,
                                    const Tensor& logits) {
    top.tile = placed;
    top.earlier = tile.classes.start;
    Call call(logits.device());
    if (!product.is_fused()) {
      call.run([&](const auto& context) { losses::find_top_classes(context, top); });
      return;
    }
    const losses::HeadOperands operands = product.operands(call, tile);
    call.run_on_gpu([&](const auto& context) {
      losses::find_top_classes_in_product(context, top, operands, Call::write_rows(logits));
    });
  });
}

Results forward_kernel(const Arguments& args) {
  const Given& given = args.given;
  given.check();
  const Head& head = given.head;
  const RowHeads heads{
      kName, head, nullptr, head.linear_weight.sym_size(0), given.temperature, args.choices};
  Call call(head.input.device());
  c10::SymDimVector shape(head.token_shape());
  shape.emplace_back(given.k);
  const Result logprobs = call.result(shape, at::kFloat);
  const Result indices = call.result(shape, at::kLong);
  ShardedRows shards(call, head.input.device(), given.shard);
  if (call.has_data()) {
    RowPass::check(heads, call);
    const int64_t tokens = heads.tokens().expect_int();
    losses::Labels labels = given.kept_tokens().read(call, tokens, 0);
    std::vector<RankFact> facts = heads.facts();
    facts.push_back({"values of k", static_cast<double>(given.k)});
    shards.compare(call, RowFunction::kTopClasses, heads.classes.expect_int(), labels, facts);
    TORCH_CHECK_VALUE(given.k <= labels.classes, "onepass.", kName, ": k is ", given.k,
                      ", expected no more than the ", labels.classes, " classes");

    const Result sums = zeros(call, {tokens, kFloatsOf<losses::SoftmaxSums>});
    const Found found{logprobs.tensor().zero_().view({tokens, given.k}),
                      indices.tensor().fill_(-1).view({tokens, given.k}), sums.tensor()};
    const RowPass pass(heads, labels, shards.shard(), heads.make_kept(call, false).tensor());
    find_in_tiles(pass, {.tile = {},
                         .count = static_cast<int>(given.k),
                         .earlier = 0,
                         .levels = logprobs.data<float>(),
                         .classes = indices.data<int64_t>(),
                         .sums = sums.data<losses::SoftmaxSums>()});
    const float gain = pass.all_rows().student_levels.gain();
    if (given.shard.is_split() && tokens > 0) {
      merge_ranks(given.shard.group, gain, found);
    }
    found.levels.sub_(found.max())
        .mul_(gain)
        .sub_(found.sum().log())
        .masked_fill_(found.classes < 0, 0);
  }
  return {logprobs.tensor(), indices.tensor(), shards.layout()};
}

constexpr Operator<forward_kernel> kForward("linear_topk_forward", Replay::kMissesHostValues);

struct PublicArguments {
  ONEPASS_FIELDS((Given, given), (std::optional<int64_t>, max_workspace_bytes));
};

Results public_kernel(const PublicArguments& args) {
  const Given& given = args.given;
  given.check();
  check_needs_no_gradient(kName, kStudentNames, given.head);
  return kForward({given, RowChoices::make(kName, given.head, nullptr, given.kept_tokens(),
                                           args.max_workspace_bytes)});
}

constexpr Operator<public_kernel> kPublic("linear_topk");

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward.define_without_gradient(library);
  kPublic.define_composite(library);
}

}  // namespace linear_topk_op
}  // namespace
}  // namespace onepass::ops
