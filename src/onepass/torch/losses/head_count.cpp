#include "onepass/torch/losses/head_count.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <numeric>

#include "onepass/losses/tokens.h"

namespace onepass::ops {
namespace {

at::Tensor send_to_host(const at::Tensor& tensor) {
  return tensor.is_cpu() ? tensor
                         : at::empty(tensor.sizes(), at::dtype(tensor.dtype()).pinned_memory(true))
                               .copy_(tensor, /*non_blocking=*/true);
}

}  // namespace

PendingCount::PendingCount(Call& call, const at::Tensor& input, const at::Tensor& target,
                           const std::optional<at::Tensor>& token_weight, int64_t ignore_index,
                           int64_t shift)
    : positions_(target.numel()),
      tokens_(shift > 0 ? positions_ - positions_ / target.size(-1) * shift : positions_) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  const int64_t length = shift > 0 ? target.size(-1) : positions_;
  const losses::Labels labels{
      .tokens = tokens_,
      .targets = call.read_indices(target),
      .options = {.ignore_index = ignore_index},
      .token_weights = token_weight.has_value() ? call.read_floats(*token_weight) : nullptr,
      .shift = shift > 0 ? losses::Shift(length, shift) : losses::Shift()};
  const Result found = call.result({losses::kCountParts}, at::kLong);
  call.run([&](const auto& context) {
    losses::run_step(context, losses::CountTokens{labels, found.data<int64_t>()});
  });
  counts_ = send_to_host(found.tensor());
  // The few positions that a small shift drops cost less in the products than a copy without them.
  constexpr int64_t kCheapShare = 8;
  if (shift > 0 && shift * kCheapShare <= length) {
    largest_dropped_ =
        send_to_host(at::linalg_vector_norm(input.narrow(-2, length - shift, shift), kInfinity));
  }
  if (const at::Device device = target.device(); !device.is_cpu()) {
    arrival_.emplace(device.type())
        .record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  }
}

int64_t PendingCount::wait() const {
  if (arrival_.has_value()) {
    arrival_->synchronize();
  }
  const auto* first = counts_.const_data_ptr<int64_t>();
  const int64_t kept = std::accumulate(first, first + counts_.numel(), int64_t{0});
  // The head's gradient multiplies dropped positions by 0, so they must be finite in any precision.
  constexpr double kLargestHalf = 65504;
  const bool keeps_dropped = kept == tokens_ && largest_dropped_.defined() &&
                             largest_dropped_.item<double>() <= kLargestHalf;
  return keeps_dropped ? positions_ : kept;
}

FullBatchForecast& FullBatchForecast::of(const at::Tensor& linear_weight) {
  thread_local FullBatchForecast forecast;
  if (forecast.head_size_ != linear_weight.numel()) {
    forecast = {};
    forecast.head_size_ = linear_weight.numel();
  }
  return forecast;
}

}  // namespace onepass::ops
