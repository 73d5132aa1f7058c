#include "onepass/torch/losses/shards.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <vector>

#include "onepass/losses/tokens.h"

namespace onepass::ops {
namespace {

constexpr int64_t kNoteWords = sizeof(losses::ShardNote) / sizeof(int64_t);

// torch has renamed this collective.
void gather(auto& group, at::Tensor& from_all, at::Tensor& own) {
  if constexpr (requires { group.all_gather_single(from_all, own); }) {
    group.all_gather_single(from_all, own)->wait();
  } else {
    group._allgather_base(from_all, own)->wait();
  }
}

}  // namespace

ShardExchange::ShardExchange(const Call& call, const LossSettings& settings,
                             const Result& summaries)
    : settings_(settings),
      ranks_(settings.is_sharded() ? c10d::resolve_process_group(settings.group)->getSize() : 0),
      summaries_(summaries),
      message_(settings.is_sharded()
                   ? call.result({summaries.tensor().sym_size(0) + 1, kNoteWords}, at::kLong)
                   : summaries),
      notes_(call.result({ranks_, kNoteWords}, at::kLong)) {}

losses::RowSummary* ShardExchange::own_summaries() const {
  return message_.data<losses::RowSummary>();
}

bool ShardExchange::exchange(Call& call, const losses::Labels& labels, int64_t own_classes) const {
  if (!settings_.is_sharded()) {
    return true;
  }
  auto* note = message_.data<losses::ShardNote>() + labels.tokens;
  call.run([&](const auto& context) {
    losses::run_step(context,
                     losses::DescribeShard{labels, settings_.first_class, own_classes, note});
  });
  const Result gathered = call.result({ranks_ * (labels.tokens + 1), kNoteWords}, at::kLong);
  at::Tensor from_all = gathered.tensor();
  at::Tensor own = message_.tensor();
  gather(*c10d::resolve_process_group(settings_.group), from_all, own);

  const auto* messages = gathered.data<losses::RowSummary>();
  call.run([&](const auto& context) {
    losses::run_step(context, losses::MergeShards{labels, messages, ranks_,
                                                  summaries_.data<losses::RowSummary>()});
  });
  notes().copy_(from_all.view({ranks_, -1, kNoteWords}).select(1, -1));
  return !from_all.is_cpu() || losses::do_shards_agree(messages, labels.tokens, ranks_);
}

void sum_over_shards(const LossSettings& settings, const at::Tensor& tensor) {
  std::vector<at::Tensor> tensors{tensor};
  c10d::resolve_process_group(settings.group)->allreduce(tensors)->wait();
}

}  // namespace onepass::ops
