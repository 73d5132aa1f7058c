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

using at::Tensor;
using at::TensorList;
using multi_tensor::Storage;

constexpr const char* kName = "optim";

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
States checked_states(TensorList params, TensorList grads, TensorList steps, TensorList exp_avgs,
                      TensorList exp_avg_sqs, TensorList max_exp_avg_sqs, TensorList master_weights,
                      Storage storage) {
  check_params(params, steps, storage);
  check_like(params, "grads", grads, false);
  States states;
  for (const auto& [name, tensors] : {std::pair{"exp_avgs", exp_avgs},
                                      {"exp_avg_sqs", exp_avg_sqs},
                                      {"max_exp_avg_sqs", max_exp_avg_sqs},
                                      {"master_weights", master_weights}}) {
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

template <typename... Options>
void kernel(TensorList params, TensorList grads, TensorList steps, TensorList exp_avgs,
            TensorList exp_avg_sqs, TensorList max_exp_avg_sqs, TensorList master_weights,
            Options... pack) {
  const AdamOptions options{pack...};
  const Storage storage = storage_of(master_weights, options.rounding_seed.has_value());
  const States states = checked_states(params, grads, steps, exp_avgs, exp_avg_sqs, max_exp_avg_sqs,
                                       master_weights, storage);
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
  const auto settings = read_settings(call, options, !max_exp_avg_sqs.empty(), storage);
  const auto gradients = in_order_of(params, grads, read);
  const auto parameters = in_order_of(params, params, write);
  const auto counts = write_list(call, steps);
  multi_tensor::UpdateLists lists{parameters, gradients, counts, {}};
  std::array<std::vector<FlatView<void>>, multi_tensor::kMostStates> state_views;
  for (size_t state = 0; state < states.size(); ++state) {
    lists.states[state] = state_views[state] = in_order_of(params, states[state], write);
  }
  call.run([&](const auto& context) { multi_tensor::update(context, lists, settings); });
}

#define ONEPASS_ADAM_OPTIONS                                                      \
  double, const OptionalTensor&, double, double, double, double, bool, bool,      \
      std::optional<int64_t>, const OptionalTensor&, std::optional<double>, bool, \
      const OptionalTensor&, const OptionalTensor&, const OptionalTensor&

constexpr Operator<kernel<ONEPASS_ADAM_OPTIONS>> kAdam(
    "adam_",
    "(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] steps, Tensor(c!)[] exp_avgs, "
    "Tensor(d!)[] exp_avg_sqs, Tensor(e!)[] max_exp_avg_sqs, Tensor(f!)[] master_weights, "
    "float lr, Tensor? device_lr, float beta1, float beta2, float eps, float weight_decay=0., "
    "bool decoupled_weight_decay=False, bool maximize=False, int? rounding_seed=None, "
    "Tensor? grad_norm=None, float? max_grad_norm=None, bool skip_nonfinite=False, "
    "Tensor? grad_scale=None, Tensor? found_inf=None, Tensor(g!)? skipped_steps=None) -> ()");

// An optimiser's step is no part of any graph, whatever the gradient mode.
template <typename... Options>
void autograd_kernel(TensorList params, TensorList grads, TensorList steps, TensorList exp_avgs,
                     TensorList exp_avg_sqs, TensorList max_exp_avg_sqs, TensorList master_weights,
                     Options... options) {
  const at::NoGradGuard no_grad;
  kAdam.below_autograd(params, grads, steps, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, master_weights,
                       options...);
  // The kernel may see views or a tracer's stand-ins, and autograd must hear of these.
  for (const TensorList written :
       {params, steps, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, master_weights}) {
    std::ranges::for_each(written, declare_write);
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kAdam.define(library, autograd_kernel<ONEPASS_ADAM_OPTIONS>);
}

void check_adam(const AdamTensors& tensors, bool rounds_at_random) {
  checked_states(tensors.params, tensors.grads, tensors.steps, tensors.exp_avgs,
                 tensors.exp_avg_sqs, tensors.max_exp_avg_sqs, tensors.master_weights,
                 storage_of(tensors.master_weights, rounds_at_random));
}

void adam_(const AdamTensors& tensors, const AdamOptions& options) {
  autograd_kernel<ONEPASS_ADAM_OPTIONS>(
      tensors.params, tensors.grads, tensors.steps, tensors.exp_avgs, tensors.exp_avg_sqs,
      tensors.max_exp_avg_sqs, tensors.master_weights, options.lr, options.device_lr, options.beta1,
      options.beta2, options.eps, options.weight_decay, options.decoupled_weight_decay,
      options.maximize, options.rounding_seed, options.grad_norm, options.max_grad_norm,
      options.skip_nonfinite, options.grad_scale, options.found_inf, options.skipped_steps);
}

}  // namespace onepass::ops
