// How operators meet torch's dispatcher.
//
// One function serves the CPU, CUDA and tracing, since Call hides the difference. Backward is an
// operator of its own, and autograd reaches both through the dispatcher: that is what lets
// torch.compile trace them.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <cstdint>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

namespace onepass::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using OptionalTensor = std::optional<at::Tensor>;

inline OptionalTensor if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// A schema has no unions, so such an argument travels as two.
template <typename Number>
std::pair<Number, OptionalTensor> number_or_tensor(const std::variant<Number, at::Tensor>& value,
                                                   Number unused) {
  if (const auto* tensor = std::get_if<at::Tensor>(&value)) {
    return {unused, *tensor};
  }
  return {std::get<Number>(value), std::nullopt};
}

// What a CUDA graph of the operator alone would do. torch.compile's graphs leave out one that
// depends on a CPU tensor's value.
enum class Replay : uint8_t { kFollowsItsInputs, kMissesHostValues };

template <typename Tag = at::Tag>
std::vector<Tag> tags_for(Replay replay) {
  // A torch without this tag makes no graph of code that has CPU tensors.
  if constexpr (requires { Tag::cudagraph_unsafe; }) {
    if (replay == Replay::kMissesHostValues) {
      return {Tag::pt2_compliant_tag, Tag::cudagraph_unsafe};
    }
  }
  return {Tag::pt2_compliant_tag};
}

template <auto kKernel>
class Operator {
 public:
  // `signature` is the schema less the name.
  constexpr Operator(const char* name, const char* signature,
                     Replay replay = Replay::kFollowsItsInputs)
      : name_(name), signature_(signature), replay_(replay) {}

  template <typename AutogradKernel>
  void define(torch::Library& library, AutogradKernel autograd_kernel) const {
    declare(library);
    library.impl(name_, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, kKernel));
    library.impl(name_, torch::dispatch(c10::DispatchKey::Autograd, std::move(autograd_kernel)));
  }

  // For a kernel that only calls other operators, which autograd and tracing then see.
  void define_composite(torch::Library& library) const {
    declare(library);
    library.impl(name_, torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, kKernel));
  }

  // Differentiating it raises.
  void define_without_gradient(torch::Library& library) const {
    define(library, torch::autograd::autogradNotImplementedFallback());
  }

  template <typename... Args>
  auto operator()(Args&&... args) const {
    static const auto handle =
        c10::Dispatcher::singleton()
            .findSchemaOrThrow(("onepass::" + std::string(name_)).c_str(), "")
            .template typed<std::remove_pointer_t<decltype(kKernel)>>();
    return handle.call(std::forward<Args>(args)...);
  }

  template <typename... Args>
  auto below_autograd(Args&&... args) const {  // NOLINT(modernize-use-nodiscard): it may be void
    const at::AutoDispatchBelowADInplaceOrView guard;
    return (*this)(std::forward<Args>(args)...);
  }

  // Autograd need see a backward operator only under create_graph=True.
  template <typename... Args>
  auto from_backward(Args&&... args) const {  // NOLINT(modernize-use-nodiscard): it may be void
    return c10::GradMode::is_enabled() ? (*this)(std::forward<Args>(args)...)
                                       : below_autograd(std::forward<Args>(args)...);
  }

 private:
  void declare(torch::Library& library) const {
    const std::vector<at::Tag> tags = tags_for(replay_);
    library.def((std::string(name_) + signature_).c_str(), tags);
  }

  const char* name_;
  const char* signature_;
  Replay replay_;
};

}  // namespace onepass::ops
