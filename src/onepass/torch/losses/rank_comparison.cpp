#include "onepass/torch/losses/rank_comparison.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <iomanip>
#include <sstream>

#include "onepass/torch/losses/collectives.h"

namespace onepass::ops {
namespace {

struct Message {
  ShardLayout layout;
  std::array<double, 24> facts;
  std::array<char, 296> refusal;  // empty if there is none

  [[nodiscard]] bool is_refusal() const { return refusal[0] != 0; }
};

int64_t& comparisons() {
  thread_local int64_t count = 0;
  return count;
}

// One from each rank. Ranks may disagree about their device too, so the group chooses it.
std::vector<Message> swap_messages(const std::string& group, at::Device device, Message own) {
  ++comparisons();
  const at::Device gpu = device.is_cuda() ? device : at::kCUDA;
  const at::Device carrier = can_send_from_cpu(group) ? at::kCPU : gpu;
  const at::Tensor sent =
      at::from_blob(&own, {sizeof(Message)}, at::kByte).to(carrier, at::kByte, false, true);
  const at::Tensor received = at::empty({count_ranks(group) * sent.numel()}, sent.options());
  gather_from_ranks(group, received, sent);
  std::vector<Message> messages(count_ranks(group));
  std::memcpy(messages.data(), received.cpu().const_data_ptr(), received.nbytes());
  return messages;
}

// "[8, 11]"
template <typename Value>
std::string by_rank(const std::vector<Message>& messages, const Value& value_of) {
  std::ostringstream text;
  text << std::setprecision(9);
  for (const Message& message : messages) {
    text << (&message == messages.data() ? "[" : ", ") << value_of(message);
  }
  return text.str() + "]";
}

void check_facts(const std::vector<Message>& messages, const std::vector<RankFact>& facts) {
  for (size_t index = 0; index < facts.size(); ++index) {
    const auto value_of = [&](const Message& message) { return message.facts[index]; };
    const bool is_same = std::ranges::all_of(messages, [&](const Message& message) {
      const double first = value_of(messages[0]);
      return value_of(message) == first || (std::isnan(value_of(message)) && std::isnan(first));
    });
    TORCH_CHECK_VALUE(is_same, "onepass.losses: the ranks have different ", facts[index].name,
                      facts[index].is_shown ? ", " + by_rank(messages, value_of) : "",
                      ". Ranks that share the classes must be given the same tokens and options. "
                      "A head that FSDP shards must be gathered first.");
  }
}

}  // namespace

ShardLayout compare_ranks(const std::string& group, const c10::Device& device, ShardLayout layout,
                          const std::vector<RankFact>& facts) {
  Message own{layout, {}, {}};
  TORCH_INTERNAL_ASSERT(facts.size() <= own.facts.size());
  std::ranges::transform(facts, own.facts.begin(), &RankFact::value);
  const std::vector<Message> messages = swap_messages(group, device, own);

  const auto refuser = std::ranges::find_if(messages, &Message::is_refusal);
  TORCH_CHECK_VALUE(refuser == messages.end(), "onepass.losses: rank ", refuser - messages.begin(),
                    " of the group could not start its loss. ", refuser->refusal.data());
  check_facts(messages, facts);

  std::vector<int64_t> starts{0};
  for (const Message& message : messages) {
    starts.push_back(starts.back() + message.layout.own_classes);
  }
  for (size_t rank = 0; rank < messages.size(); ++rank) {
    const ShardLayout& told = messages[rank].layout;
    TORCH_CHECK_VALUE(
        told.classes == 0 || (told.first_class == starts[rank] && told.classes == starts.back()),
        "onepass.losses: shard_sizes must be ",
        by_rank(messages, [](const Message& message) { return message.layout.own_classes; }),
        " on every rank");
  }
  return {layout.own_classes, starts[own_rank(group)], starts.back()};
}

int64_t rank_comparisons() { return comparisons(); }

bool refuse_comparison(const std::string& group, int gpu, const std::string& reason) {
  Message own{};
  reason.copy(own.refusal.data(), own.refusal.size() - 1);
  // The cut must not leave half of a character.
  std::ranges::replace_if(own.refusal, [](char letter) { return (letter & 0x80) != 0; }, '?');
  return std::ranges::all_of(
      swap_messages(group, {at::kCUDA, static_cast<at::DeviceIndex>(gpu)}, own),
      &Message::is_refusal);
}

}  // namespace onepass::ops
