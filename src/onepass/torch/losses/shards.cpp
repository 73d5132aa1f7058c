#include "onepass/torch/losses/shards.h"

#include <utility>

#include "onepass/losses/tokens.h"
#include "onepass/torch/losses/collectives.h"
#include "onepass/torch/losses/rank_comparison.h"

namespace onepass::ops {
namespace {

constexpr int64_t kNoteWords = sizeof(losses::ShardNote) / sizeof(int64_t);

}  // namespace

losses::Fingerprint fingerprint_of(Call& call, const losses::Labels& labels,
                                   int64_t class_weights) {
  const Result found = call.result({sizeof(losses::Fingerprint) / sizeof(double)}, at::kDouble);
  call.run([&](const auto& context) {
    losses::run_step(
        context, losses::TakeFingerprint{labels, class_weights, found.data<losses::Fingerprint>()});
  });
  return *static_cast<const losses::Fingerprint*>(found.tensor().cpu().const_data_ptr());
}

Result make_layout(const Call& call, bool is_lacking) {
  TORCH_CHECK_VALUE(!is_lacking || (call.has_data() && !call.is_capturing()),
                    "onepass.losses: shard_sizes is None, expected each rank's number of classes: "
                    "they cannot be found out while the loss is being traced");
  return is_lacking ? Call(at::kCPU).result({2}, at::kLong) : call.result({0}, at::kLong);
}

ShardExchange::ShardExchange(const Call& call, LossSettings& settings, c10::SymInt own_classes,
                             const Result& summaries)
    : settings_(settings),
      own_classes_(std::move(own_classes)),
      summaries_(summaries),
      message_(settings.is_sharded()
                   ? call.result({summaries.tensor().sym_size(0) + 1, kNoteWords}, at::kLong)
                   : summaries),
      layout_(make_layout(call, settings.lacks_layout())) {}

void ShardExchange::compare(Call& call, const LossArguments& args, losses::Labels& labels,
                            const HeadFacts& head) const {
  if (!settings_.is_sharded() || call.is_capturing()) {
    return;
  }
  const auto number = [](auto value) { return static_cast<double>(value); };
  const at::Device device = summaries_.tensor().device();
  const losses::Fingerprint found = fingerprint_of(call, labels, args.class_weight_count());
  const ShardLayout layout = compare_ranks(
      settings_.group, device,
      {own_classes_.expect_int(), settings_.first_class, settings_.classes},
      {{"loss functions", number((settings_.logprobs ? 1 : 0) + (head.hidden > 0 ? 2 : 0)), false},
       {"kinds of device", number(device.is_cuda()), false},
       {"values of shift", number(args.shift())},
       {"numbers of tokens", number(labels.tokens)},
       {"hidden sizes", number(head.hidden)},
       {"values of ignore_index", number(settings_.ignore_index)},
       {"values of reduction", number(static_cast<int>(labels.options.reduction)), false},
       {"values of return_stats or return_entropy", number(settings_.detailed), false},
       {"targets, or token weights of 0", found.targets, false},
       {"values of token_weight", found.token_weights, false},
       {"numbers of class weights", number(args.class_weight_count())},
       {"class weights", found.class_weights, false},
       {"values of normalizer", found.normalizer},
       {"values of label_smoothing", found.label_smoothing},
       {"values of z_loss", found.z_loss},
       {"values of logit_scale / temperature", found.logit_scale},
       {"values of softcap / temperature", found.softcap},
       {"hidden states", number(head.rows), false},
       {"needs for the gradient of input", number(head.sums_input_gradient)},
       {"needs for the gradients of options", number(settings_.learns_numbers)}});
  if (settings_.lacks_layout()) {
    args.check_class_weights(layout.classes);
    layout_.data<int64_t>()[0] = settings_.first_class = layout.first_class;
    layout_.data<int64_t>()[1] = settings_.classes = labels.classes = layout.classes;
  }
}

losses::RowSummary* ShardExchange::own_summaries() const {
  return message_.data<losses::RowSummary>();
}

void ShardExchange::exchange(Call& call, const losses::Labels& labels) const {
  if (!settings_.is_sharded()) {
    return;
  }
  auto* note = message_.data<losses::ShardNote>() + labels.tokens;
  call.run([&](const auto& context) {
    losses::run_step(context, losses::DescribeShard{labels, settings_.first_class,
                                                    own_classes_.expect_int(), note});
  });
  const int64_t ranks = count_ranks(settings_.group);
  const Result gathered = call.result({ranks * (labels.tokens + 1), kNoteWords}, at::kLong);
  gather_from_ranks(settings_.group, gathered.tensor(), message_.tensor());
  call.run([&](const auto& context) {
    losses::run_step(context, losses::MergeShards{labels, gathered.data<losses::RowSummary>(),
                                                  ranks, summaries_.data<losses::RowSummary>()});
  });
}

}  // namespace onepass::ops
