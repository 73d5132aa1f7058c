// One step of Adam or AdamW over lists of tensors: checks and dispatch.
#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "onepass/multi_tensor/update.h"
#include "onepass/torch/multi_tensor/optimizer_ops.h"
#include "onepass/torch/multi_tensor/tensor_list.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {
namespace adam_op {

using multi_tensor::Storage;

constexpr const char* kName = "optim";

using Lists = AdamLists<TensorList>;

struct Arguments {
  ONEPASS_FIELDS((Lists, tensors), (AdamOptions, options));
};

Lists borrow(const AdamTensors& tensors) {
  Lists lists;
  leaves_of(lists) = leaves_of(tensors);
  return lists;
}

void check_length(TensorList params, const char* name, TensorList tensors) {
  TORCH_CHECK_VALUE(tensors.size() == params.size(), "onepass.", kName, ": there are ",
                    tensors.size(), " of ", name, ", expected one for each of ", params.size(),
                    " parameters");
}

void check_like(TensorList params, const char* name, TensorList tensors, bool is_float32) {
  check_length(params, name, tensors);
  for (int64_t index = 0; index < std::ssize(tensors); ++index) {
    const Tensor& parameter = params[index];
    Argument(kName, name, tensors[index], index)
        .has_dtype({is_float32 ? at::kFloat : parameter.scalar_type()},
                   is_float32 ? "float32, beside master weights" : "that of its parameter")
        .is_on(params[0].device(), "params[0]")
        .has_shape(tensors[index].sym_sizes().equals(parameter.sym_sizes()), parameter.sym_sizes());
  }
}

void check_params(TensorList params, TensorList steps, Storage storage) {
  check_length(params, "steps", steps);
  for (int64_t index = 0; index < std::ssize(params); ++index) {
    const Argument parameter(kName, "params", params[index], index);
    parameter.is_float().is_on(params[0].device(), "params[0]");
    if (storage == Storage::kStochastic) {
      parameter.has_dtype({at::kFloat, at::kBFloat16}, "float32 or bfloat16, to round at random");
    }
    Argument(kName, "steps", steps[index], index)
        .has_dtype({at::kFloat}, "float32")
        .is_on(params[0].device(), "params[0]")
        .is_single();
  }
}

Storage storage_of(TensorList master_weights, bool rounds_at_random) {
  if (!master_weights.empty()) {
    return Storage::kMaster;
  }
  return rounds_at_random ? Storage::kStochastic : Storage::kNearest;
}

using States = c10::SmallVector<TensorList, multi_tensor::kMostStates>;

// Checks every list, and returns those of the state that are in use.
States checked_states(const Lists& lists, Storage storage) {
  const TensorList params = lists.params;
  check_params(params, lists.steps, storage);
  check_like(params, "grads", lists.grads, false);
  States states;
  for (const auto& [name, tensors] : {std::pair{"exp_avgs", lists.exp_avgs},
                                      {"exp_avg_sqs", lists.exp_avg_sqs},
                                      {"max_exp_avg_sqs", lists.max_exp_avg_sqs},
                                      {"master_weights", lists.master_weights}}) {
    if (states.size() < 2 || !tensors.empty()) {
      check_like(params, name, tensors, storage == Storage::kMaster);
      states.push_back(tensors);
    }
  }
  return states;
}

void check_options(const AdamOptions& options, at::Device device) {
  for (const auto& [name, tensor] : {std::pair{"lr", &options.device_lr},
                                     {"grad_norm", &options.grad_norm},
                                     {"grad_scale", &options.grad_scale},
                                     {"found_inf", &options.found_inf}}) {
    if (tensor->has_value()) {
      Argument(kName, name, **tensor)
          .has_dtype({at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}, "a floating-point type")
          .is_single()
          .is_on(device, "params[0]");
    }
  }
  if (options.skipped_steps.has_value()) {
    Argument(kName, "skipped_steps", *options.skipped_steps)
        .has_dtype({at::kLong}, "int64")
        .is_single()
        .is_on(device, "params[0]");
  }
  TORCH_CHECK_VALUE(
      options.grad_norm.has_value() || !(options.max_grad_norm || options.skip_nonfinite),
      "onepass.", kName, ": grad_norm is None, but clipping and skipping need it");
}

multi_tensor::UpdateSettings read_settings(Call& call, const AdamOptions& options, bool is_amsgrad,
                                           Storage storage) {
  const auto read = [&](const OptionalTensor& tensor) {
    return tensor.has_value() ? call.read_floats(*tensor) : nullptr;
  };
  multi_tensor::AdamSettings adam{{static_cast<float>(options.lr), {read(options.device_lr)}},
                                  multi_tensor::MovingAverage(options.beta1),
                                  multi_tensor::MovingAverage(options.beta2),
                                  static_cast<float>(options.eps)};
  (options.decoupled_weight_decay ? adam.decoupled_decay : adam.coupled_decay) =
      static_cast<float>(options.weight_decay);
  return {is_amsgrad ? multi_tensor::UpdateRule(multi_tensor::Adam<true>{adam})
                     : multi_tensor::UpdateRule(multi_tensor::Adam<false>{adam}),
          {options.maximize ? -1.0F : 1.0F, read(options.grad_scale), read(options.found_inf),
           read(options.grad_norm), static_cast<float>(options.max_grad_norm.value_or(kInfinity)),
           options.skip_nonfinite},
          storage,
          static_cast<uint64_t>(options.rounding_seed.value_or(0)),
          options.skipped_steps.has_value()
              ? static_cast<int64_t*>(Call::write_single(*options.skipped_steps))
              : nullptr};
}

// Views of `tensors` in the order of their parameters' memory, so that a channels-last parameter
// whose gradient and state are laid out alike needs no copy.
template <typename View>
auto in_order_of(TensorList params, TensorList tensors, const View& view) {
  std::vector<decltype(view(params[0]))> views;
  views.reserve(tensors.size());
  for (size_t index = 0; index < tensors.size(); ++index) {
    const Tensor& parameter = params[index];
    if (parameter.is_contiguous()) {
      views.push_back(view(tensors[index]));
      continue;
    }
    at::DimVector dims(parameter.dim());
    std::iota(dims.begin(), dims.end(), 0);
    std::ranges::sort(dims, {}, [&](int64_t dim) { return -parameter.stride(dim); });
    views.push_back(view(tensors[index].permute(dims)));
  }
  return views;
}

void kernel(const Arguments& args) {
  const auto& [tensors, options] = args;
  const TensorList params = tensors.params;
  const Storage storage = storage_of(tensors.master_weights, options.rounding_seed.has_value());
  const States states = checked_states(tensors, storage);
  if (params.empty()) {
    return;
  }
  check_options(options, params[0].device());
  Call call(params[0].device());
  if (!call.has_data()) {
    return;
  }
  check_no_overlap(kName, "params", params);

  const auto read = [&](const Tensor& tensor) { return call.read_flat(tensor, Order::kRowMajor); };
  const auto write = [&](const Tensor& tensor) {
    return call.write_flat(tensor, Order::kRowMajor);
  };
  const auto settings = read_settings(call, options, !tensors.max_exp_avg_sqs.empty(), storage);
  const auto gradients = in_order_of(params, tensors.grads, read);
  const auto parameters = in_order_of(params, params, write);
  const auto counts = write_list(call, tensors.steps);
  multi_tensor::UpdateLists lists{parameters, gradients, counts, {}};
  std::array<std::vector<FlatView<void>>, multi_tensor::kMostStates> state_views;
  for (size_t state = 0; state < states.size(); ++state) {
    lists.states[state] = state_views[state] = in_order_of(params, states[state], write);
  }
  call.run([&](const auto& context) { multi_tensor::update(context, lists, settings); });
}

constexpr Operator<kernel> kAdam("adam_");

// An optimiser's step is no part of any graph, whatever the gradient mode.
void autograd_kernel(const Arguments& args) {
  const at::NoGradGuard no_grad;
  kAdam.below_autograd(args);
  // The kernel may see views or a tracer's stand-ins, and autograd must hear of these.
  const Lists& lists = args.tensors;
  for (const TensorList written : {lists.params, lists.steps, lists.exp_avgs, lists.exp_avg_sqs,
                                   lists.max_exp_avg_sqs, lists.master_weights}) {
    std::ranges::for_each(written, declare_write);
  }
}

TORCH_LIBRARY_FRAGMENT(onepass, library) { kAdam.define<autograd_kernel>(library); }

}  // namespace adam_op
}  // namespace

void check_adam(const AdamTensors& tensors, bool rounds_at_random) {
  adam_op::checked_states(adam_op::borrow(tensors),
                          adam_op::storage_of(tensors.master_weights, rounds_at_random));
}

void adam_(const AdamTensors& tensors, const AdamOptions& options) {
  adam_op::autograd_kernel({adam_op::borrow(tensors), options});
}

}  // namespace onepass::ops
