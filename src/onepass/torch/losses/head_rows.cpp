#include "onepass/torch/losses/head_rows.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "onepass/losses/tokens.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/losses/head_count.h"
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

int64_t find_rows(Call& call, const Arguments& args) {
  const auto& [input, target, token_weight, ignore_index, shift, device] = args;
  if (target.numel() == 0 || call.is_capturing()) {
    return target.numel() == 0 ? 0 : kUnknownCount;
  }
  return PendingCount(call, input, target, token_weight, ignore_index, shift).wait();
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
  return as_count(find_rows(call, args));
}

constexpr Operator<kernel> kCount("count_rows", Replay::kMissesHostValues);

TORCH_LIBRARY_FRAGMENT(onepass, library) { kCount.define_without_gradient(library); }

}  // namespace count_rows_op
}  // namespace

Tensor count_rows(const Tensor& input, const Tensor& target, const OptionalTensor& token_weight,
                  int64_t ignore_index, int64_t shift) {
  return count_rows_op::kCount({input.detach(), target, token_weight, ignore_index, shift});
}

Tensor as_count(int64_t rows) {
  const Result count = Call(at::kCPU).result({}, at::kLong);
  *count.data<int64_t>() = rows;
  return count.tensor();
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
