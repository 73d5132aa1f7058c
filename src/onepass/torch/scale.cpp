// multi_tensor.scale_: checks, dispatch and autograd.
#include <ATen/MemoryOverlap.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include <algorithm>
#include <cstddef>
#include <vector>

#include "onepass/multi_tensor/kernels.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/registration.h"
#include "onepass/torch/tensor_list.h"

namespace onepass::ops {
namespace {

using at::Tensor;

constexpr const char* kName = "multi_tensor.scale_";

at::Device check(at::TensorList tensors, const OptionalTensor& factor,
                 const OptionalTensor& found_inf) {
  const at::Device device = check_list(kName, tensors, found_inf);
  if (factor.has_value()) {
    const Argument argument(kName, "factor", *factor);
    argument.has_dtype({at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}, "a floating-point type")
        .is_single();
    if (!factor->is_cpu() && !tensors.empty()) {
      argument.is_on(device, "tensors[0]");
    }
  }
  return device;
}

// Threads would race over memory that stands in the list twice, as a tied weight's gradient can.
void check_no_overlap(at::TensorList tensors) {
  struct Extent {
    MemoryRange range;
    int64_t position;
  };
  std::vector<Extent> extents;
  extents.reserve(tensors.size());
  for (int64_t index = 0; index < std::ssize(tensors); ++index) {
    const Tensor& tensor = tensors[index];
    if (tensor.numel() == 0) {
      continue;
    }
    TORCH_CHECK_VALUE(at::has_internal_overlap(tensor) != at::MemOverlap::Yes,
                      Argument(kName, "tensors", tensor, index).label(), " has strides ",
                      tensor.strides(), ", so its elements share memory; clone it first");
    // The others may interleave, as columns do. They are scaled in copies, with no race.
    if (tensor.is_non_overlapping_and_dense()) {
      extents.push_back({memory_of(tensor), index});
    }
  }
  std::ranges::sort(extents, {}, [](const Extent& extent) { return extent.range.begin; });
  for (size_t next = 1; next < extents.size(); ++next) {
    const auto [first, second] = std::minmax(extents[next - 1].position, extents[next].position);
    TORCH_CHECK_VALUE(extents[next - 1].range.end <= extents[next].range.begin, "onepass.", kName,
                      ": tensors[", first, "] and tensors[", second,
                      "] share memory; expected each element once");
  }
}

multi_tensor::Factor read_factor(Call& call, double constant, const OptionalTensor& factor,
                                 at::TensorList tensors) {
  if (!factor.has_value()) {
    return {static_cast<float>(constant)};
  }
  if (factor->is_cpu()) {
    return {static_cast<float>(constant * factor->item<double>())};
  }
  // A factor taken from the list itself would change while the kernel reads it.
  const bool is_in_list = std::ranges::any_of(
      tensors, [&](const Tensor& tensor) { return tensor.is_alias_of(*factor); });
  const bool needs_copy = is_in_list || factor->scalar_type() == at::kDouble;
  const Tensor value = needs_copy ? factor->to(at::kFloat, false, /*copy=*/true) : *factor;
  return {static_cast<float>(constant), call.read_strided<1>(value.reshape(1))};
}

void kernel(at::TensorList tensors, double constant, const OptionalTensor& factor,
            const OptionalTensor& found_inf) {
  Call call(check(tensors, factor, found_inf));
  if (!call.has_data() || tensors.empty()) {
    return;
  }
  check_no_overlap(tensors);
  const multi_tensor::Factor product = read_factor(call, constant, factor, tensors);
  const multi_tensor::Flag flag = write_flag(found_inf);
  std::vector<FlatView<void>> views;
  views.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    views.push_back(call.write_flat(tensor));
  }
  call.run([&](const auto& context) { multi_tensor::scale(context, views, product, flag); });
}

constexpr Operator<kernel> kScale(
    "scale_",
    "(Tensor(a!)[] tensors, float constant, Tensor? factor, Tensor(b!)? found_inf) -> ()");

// Out of place, because mark_dirty refuses views and breaks under torch.compile.
struct Scaled : torch::autograd::Function<Scaled> {
  static Tensor forward(AutogradContext* ctx, const Tensor& tensor, double constant,
                        const OptionalTensor& factor, const OptionalTensor& found_inf) {
    ctx->save_for_backward({factor.value_or(Tensor())});
    ctx->saved_data["constant"] = constant;
    Tensor scaled = tensor.clone();
    kScale.below_autograd(scaled, constant, factor, found_inf);
    return scaled;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& upstream) {
    const Tensor scaled = upstream[0].clone();
    kScale(scaled, ctx->saved_data["constant"].toDouble(),
           if_defined(ctx->get_saved_variables()[0]), std::nullopt);
    return {scaled, {}, {}, {}};
  }
};

void autograd_kernel(at::TensorList tensors, double constant, const OptionalTensor& factor,
                     const OptionalTensor& found_inf) {
  if (factor.has_value()) {
    Argument(kName, "factor", *factor).needs_no_gradient();
  }
  if (std::ranges::none_of(tensors, is_differentiated)) {
    kScale.below_autograd(tensors, constant, factor, found_inf);
    // Under tracing the kernel sees stand-ins, and autograd must hear of these.
    std::ranges::for_each(tensors, declare_write);
    return;
  }
  check(tensors, factor, found_inf);
  if (!at::areAnyTensorSubclassLike(tensors)) {  // traced tensors have no addresses
    check_no_overlap(tensors);
  }
  variable_list scaled;
  for (const Tensor& tensor : tensors) {
    torch::autograd::check_inplace(tensor, tensor.requires_grad());
    scaled.push_back(Scaled::apply(tensor, constant, factor, found_inf));
  }
  for (size_t index = 0; index < tensors.size(); ++index) {
    tensors[index].copy_(scaled[index]);
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(onepass, library) { kScale.define(library, autograd_kernel); }

void scale_(at::TensorList tensors, const std::variant<double, Tensor>& factor,
            const OptionalTensor& found_inf) {
  const auto [constant, tensor] = number_or_tensor(factor, 1.0);
  kScale(tensors, constant, tensor, found_inf);
}

}  // namespace onepass::ops
