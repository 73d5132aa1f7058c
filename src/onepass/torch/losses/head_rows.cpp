#include "onepass/torch/losses/head_rows.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <numeric>

#include "onepass/losses/tokens.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {
namespace count_rows_op {

struct Arguments {
  ONEPASS_FIELDS((Tensor, input), (Tensor, target), (OptionalTensor, token_weight),
                 (int64_t, ignore_index), (int64_t, shift),
                 // Tracing takes a result to be on the inputs' device, unless a keyword of this
                 // name says otherwise.
                 (Keyword<at::Device>, device, at::kCPU));
};

int64_t add_up(const Tensor& counts) {
  const Tensor on_host =
      at::empty(counts.sizes(), at::dtype(at::kLong).pinned_memory(counts.is_cuda())).copy_(counts);
  const auto* first = on_host.const_data_ptr<int64_t>();
  return std::accumulate(first, first + on_host.numel(), int64_t{0});
}

int64_t find_rows(Call& call, const Arguments& args) {
  const auto& [input, target, token_weight, ignore_index, shift, device] = args;
  const int64_t positions = target.numel();
  if (positions == 0 || call.is_capturing()) {
    return positions == 0 ? 0 : kUnknownCount;
  }
  const int64_t length = shift > 0 ? target.size(-1) : positions;
  const losses::Labels labels{
      .tokens = positions - positions / length * shift,
      .targets = call.read_indices(target),
      .options = {.ignore_index = ignore_index},
      .token_weights = token_weight.has_value() ? call.read_floats(*token_weight) : nullptr,
      .shift = shift > 0 ? losses::Shift(length, shift) : losses::Shift()};
  const Result found = call.result({losses::kCountParts}, at::kLong);
  call.run([&](const auto& context) {
    losses::run_step(context, losses::CountTokens{labels, found.data<int64_t>()});
  });
  constexpr int64_t kCheapShare = 8;
  if (shift == 0 || shift * kCheapShare > length) {
    return add_up(found.tensor());
  }
  // The few positions that this shift drops cost less in the products than a copy without them. But
  // the head's gradient multiplies them by 0, so they must be finite in any precision.
  constexpr double kLargestHalf = 65504;
  const Tensor largest = at::linalg_vector_norm(input.narrow(-2, length - shift, shift), kInfinity);
  const int64_t kept = add_up(found.tensor());
  return kept == labels.tokens && largest.item<double>() <= kLargestHalf ? positions : kept;
}

Tensor kernel(const Arguments& args) {
  const auto& [input, target, token_weight, ignore_index, shift, device] = args;
  const char* name = "count_rows";
  TORCH_CHECK_VALUE(device.is_cpu(), "onepass.", name, ": device is ", device, ", expected cpu");
  Argument(name, "target", target)
      .is_integer()
      .has_shape(shift == 0 || (shift > 0 && target.dim() > 0 && target.sym_size(-1) >= shift),
                 "sequences of ", shift, " or more");
  if (token_weight.has_value()) {
    Argument(name, "token_weight", *token_weight)
        .is_on(target.device(), "target")
        .has_shape(token_weight->sym_sizes().equals(target.sym_sizes()), target.sym_sizes());
  }
  Call call(target.device());
  if (!call.has_data()) {
    return call.result({}, at::kLong).tensor();
  }
  const Result count = Call(device).result({}, at::kLong);
  *count.data<int64_t>() = find_rows(call, args);
  return count.tensor();
}

constexpr Operator<kernel> kCount("count_rows", Replay::kMissesHostValues);

TORCH_LIBRARY_FRAGMENT(onepass, library) { kCount.define_without_gradient(library); }

}  // namespace count_rows_op
}  // namespace

Tensor count_rows(const Tensor& input, const Tensor& target, const OptionalTensor& token_weight,
                  int64_t ignore_index, int64_t shift) {
  return count_rows_op::kCount({input.detach(), target, token_weight, ignore_index, shift});
}

bool is_traced(const Tensor& count) {
  using c10::impl::TorchDispatchModeKey;
  return !(count.key_set() & at::kTensorSubclassLike).empty() ||
         c10::impl::TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::PROXY).has_value();
}

RowCount read_count(const Tensor& count, int64_t positions, int64_t tokens) {
  Argument("count_rows", "count", count)
      .has_dtype({at::kLong}, "int64")
      .is_on(at::kCPU, "its result")
      .is_single();
  const int64_t rows = *count.const_data_ptr<int64_t>();
  if (rows == positions) {
    return {rows, false};
  }
  TORCH_CHECK_VALUE(rows >= kUnknownCount && rows <= tokens, "onepass: count is ", rows,
                    ", expected the result of count_rows");
  return {rows == kUnknownCount ? tokens : rows, true};
}

HeadRows::HeadRows(Call& call, const losses::Labels& labels, RowCount rows)
    : rows_(rows),
      tokens_(call.result({rows.count}, at::kLong)),
      positions_(call.result({rows.count}, at::kLong)) {
  const losses::AssignRows assign{labels, rows.count, rows.is_packed, tokens_.data<int64_t>(),
                                  positions_.data<int64_t>()};
  call.run([&](const auto& context) { losses::run_step(context, assign); });
}

}  // namespace onepass::ops
