#include "onepass/torch/multi_tensor/adam_state.h"

#include <optional>

#include "onepass/torch/checks.h"

namespace onepass::ops {
namespace {
namespace adam_state {

using multi_tensor::kBlockElements;
using multi_tensor::Storage;

constexpr const char* kName = "optim";

struct WantedDtype {
  std::optional<at::ScalarType> dtype;  // or else the parameter's
  const char* description;
};

constexpr WantedDtype kOwn{std::nullopt, "that of its parameter"};
constexpr WantedDtype kWide{at::kFloat, "float32, beside master weights"};
constexpr WantedDtype kCodes{at::kByte, "uint8, for 8-bit state"};
constexpr WantedDtype kLowBytes{at::kChar, "int8"};

void check_length(TensorList params, const char* name, TensorList tensors) {
  TORCH_CHECK_VALUE(tensors.size() == params.size(), "onepass.", kName, ": there are ",
                    tensors.size(), " of ", name, ", expected one for each of ", params.size(),
                    " parameters");
}

void check_contiguous(const Argument& argument, const Tensor& bytes) {
  TORCH_CHECK_VALUE(bytes.is_contiguous(), argument.label(), " has strides ", bytes.sym_strides(),
                    ", expected it to be contiguous");
}

void check_like(TensorList params, const char* name, TensorList tensors, WantedDtype wanted) {
  check_length(params, name, tensors);
  for (int64_t index = 0; index < std::ssize(tensors); ++index) {
    const Tensor& parameter = params[index];
    const Tensor& tensor = tensors[index];
    const Argument argument(kName, name, tensor, index);
    argument.has_dtype({wanted.dtype.value_or(parameter.scalar_type())}, wanted.description)
        .is_on(params[0].device(), "params[0]")
        .has_shape(tensor.sym_sizes().equals(parameter.sym_sizes()), parameter.sym_sizes());
    if (!tensor.is_floating_point()) {
      check_contiguous(argument, tensor);
    }
  }
}

void check_scales(TensorList params, const char* name, TensorList scales) {
  check_length(params, name, scales);
  for (int64_t index = 0; index < std::ssize(scales); ++index) {
    const c10::SymInt blocks = (params[index].sym_numel() + (kBlockElements - 1)) / kBlockElements;
    const Argument argument(kName, name, scales[index], index);
    argument.has_dtype({at::kByte}, kCodes.description)
        .is_on(params[0].device(), "params[0]")
        .has_shape(scales[index].sym_numel() == blocks, blocks, " elements, one for each ",
                   kBlockElements, " of its parameter");
    check_contiguous(argument, scales[index]);
  }
}

void check_params(TensorList params, TensorList steps, Storage storage) {
  check_length(params, "steps", steps);
  for (int64_t index = 0; index < std::ssize(params); ++index) {
    const Argument parameter(kName, "params", params[index], index);
    parameter.is_float().is_on(params[0].device(), "params[0]");
    if (storage == Storage::kStochastic) {
      parameter.has_dtype({at::kFloat, at::kBFloat16}, "float32 or bfloat16, to round at random");
    } else if (storage == Storage::kLowByte) {
      parameter.has_dtype({at::kBFloat16}, "bfloat16, beside low bytes");
    }
    Argument(kName, "steps", steps[index], index)
        .has_dtype({at::kFloat}, "float32")
        .is_on(params[0].device(), "params[0]")
        .is_single();
  }
}

Storage storage_of(const AdamLists<TensorList>& lists, bool rounds_at_random) {
  if (!lists.master_weights.empty()) {
    TORCH_CHECK_VALUE(lists.low_bytes.empty(), "onepass.", kName,
                      ": there are master_weights and low_bytes, expected at most one of them");
    return Storage::kMaster;
  }
  if (!lists.low_bytes.empty()) {
    return Storage::kLowByte;
  }
  return rounds_at_random ? Storage::kStochastic : Storage::kNearest;
}

AdamState checked(const AdamLists<TensorList>& lists, bool rounds_at_random) {
  const TensorList params = lists.params;
  AdamState state{storage_of(lists, rounds_at_random), {}, {}};
  check_params(params, lists.steps, state.storage);
  check_like(params, "grads", lists.grads, kOwn);

  const auto add = [&](const char* name, TensorList tensors, WantedDtype wanted) {
    check_like(params, name, tensors, wanted);
    state.states.push_back(tensors);
  };
  const bool has_codes = !lists.exp_avg_scales.empty() || !lists.exp_avg_sq_scales.empty() ||
                         !lists.max_exp_avg_sq_scales.empty();
  const auto add_moment = [&](const char* name, TensorList tensors, const char* scales_name,
                              TensorList scales) {
    if (has_codes) {
      add(name, tensors, kCodes);
      check_scales(params, scales_name, scales);
      state.scales.push_back(scales);
    } else {
      add(name, tensors, state.storage == Storage::kMaster ? kWide : kOwn);
    }
  };
  add_moment("exp_avgs", lists.exp_avgs, "exp_avg_scales", lists.exp_avg_scales);
  add_moment("exp_avg_sqs", lists.exp_avg_sqs, "exp_avg_sq_scales", lists.exp_avg_sq_scales);
  if (!lists.max_exp_avg_sqs.empty() || !lists.max_exp_avg_sq_scales.empty()) {
    add_moment("max_exp_avg_sqs", lists.max_exp_avg_sqs, "max_exp_avg_sq_scales",
               lists.max_exp_avg_sq_scales);
  }
  if (state.storage == Storage::kMaster) {
    add("master_weights", lists.master_weights, kWide);
  } else if (state.storage == Storage::kLowByte) {
    add("low_bytes", lists.low_bytes, kLowBytes);
  }
  return state;
}

}  // namespace adam_state
}  // namespace

AdamState checked_state(const AdamLists<TensorList>& lists, bool rounds_at_random) {
  return adam_state::checked(lists, rounds_at_random);
}

}  // namespace onepass::ops
