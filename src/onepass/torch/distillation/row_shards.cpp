#include "onepass/torch/distillation/row_shards.h"

#include <utility>

#include "onepass/torch/losses/shards.h"

namespace onepass::ops {

Shard Shard::with_layout(const Tensor& layout) const {
  if (!lacks_layout()) {
    return *this;
  }
  return {group, layout.const_data_ptr<int64_t>()[0], layout.const_data_ptr<int64_t>()[1]};
}

ShardedRows::ShardedRows(const Call& call, at::Device device, Shard shard)
    : shard_(std::move(shard)),
      layout_(make_layout(call, shard_.lacks_layout())),
      device_(device) {}

void ShardedRows::compare(Call& call, RowFunction function, int64_t own_classes,
                          losses::Labels& labels, const std::vector<RankFact>& more_facts) {
  if (shard_.is_split() && !call.is_capturing()) {
    const losses::Fingerprint found = fingerprint_of(call, labels, 0);
    std::vector<RankFact> facts{
        {"loss functions", static_cast<double>(function), false},
        {"kinds of device", device_.is_cuda() ? 1.0 : 0.0, false},
        {"numbers of tokens", static_cast<double>(labels.tokens)},
        {"values of reduction", static_cast<double>(labels.options.reduction), false},
        {"targets or masks", found.targets, false},
        {"masks", found.token_weights, false},
        {"values of normalizer", found.normalizer}};
    facts.insert(facts.end(), more_facts.begin(), more_facts.end());
    const ShardLayout layout = compare_ranks(
        shard_.group, device_, {own_classes, shard_.first_class, shard_.all_classes}, facts);
    if (shard_.lacks_layout()) {
      layout_.data<int64_t>()[0] = shard_.first_class = layout.first_class;
      layout_.data<int64_t>()[1] = shard_.all_classes = layout.classes;
    }
  }
  labels.classes = shard_.classes(own_classes);
}

}  // namespace onepass::ops
