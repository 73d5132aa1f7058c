// How operators meet torch's dispatcher.
//
// An operator's kernel is a function `Results kernel(const Arguments&)`. Arguments is a struct of
// fields (fields.h), and Results is one too, or a tensor, a vector of tensors, or void.
//
// One kernel serves the CPU, CUDA and tracing, since Call hides the difference. Backward is an
// operator of its own, and autograd reaches both through the dispatcher: that is what lets
// torch.compile trace them.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "onepass/torch/fields.h"
#include "onepass/torch/schema.h"

namespace onepass::ops {

// A schema has no unions, so such an argument travels as two.
template <typename Number>
std::pair<Number, OptionalTensor> number_or_tensor(const std::variant<Number, Tensor>& value,
                                                   Number unused) {
  if (const auto* tensor = std::get_if<Tensor>(&value)) {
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

// How the dispatcher passes a leaf.
template <typename Leaf>
struct Passed {
  using Type =
      std::conditional_t<std::is_same_v<Leaf, Tensor> || std::is_same_v<Leaf, OptionalTensor>,
                         const Leaf&, Leaf>;
  static void store(Leaf& leaf, Type& passed) { leaf = std::move(passed); }
};

template <typename Number>
struct Passed<NumberList<Number>> {
  using Type = c10::ArrayRef<Number>;
  static void store(NumberList<Number>& leaf, Type passed) {
    leaf.append(passed.begin(), passed.end());
  }
};

// A function from struct to struct, as the dispatcher sees it: from leaves to a tuple of leaves.
template <auto kFunction, typename Arguments, typename = Leaves<Arguments>>
struct Flattened;

template <auto kFunction, typename Arguments, typename... Leaf>
struct Flattened<kFunction, Arguments, std::tuple<Leaf&...>> {
  static auto call(Passed<Leaf>::Type... passed) {
    Arguments arguments;
    std::apply([&](Leaf&... leaves) { (Passed<Leaf>::store(leaves, passed), ...); },
               leaves_of(arguments));
    if constexpr (HasFields<decltype(kFunction(std::move(arguments)))>) {
      auto results = kFunction(std::move(arguments));
      static_assert(std::tuple_size_v<Leaves<decltype(results)>> > 1, "return the tensor itself");
      return std::apply([](auto&... leaves) { return std::tuple(std::move(leaves)...); },
                        leaves_of(results));
    } else {
      return kFunction(std::move(arguments));
    }
  }
};

template <auto kKernel>
class Operator;

template <typename Results, typename Arguments, Results (*kKernel)(const Arguments&)>
class Operator<kKernel> {
 public:
  constexpr explicit Operator(const char* name, Replay replay = Replay::kFollowsItsInputs)
      : name_(name), replay_(replay) {}

  // `kAutogradKernel` is like the kernel, but may take the arguments by value.
  template <auto kAutogradKernel>
  void define(torch::Library& library) const {
    declare(library, c10::DispatchKey::CompositeExplicitAutograd);
    library.impl(name_, torch::dispatch(c10::DispatchKey::Autograd,
                                        &Flattened<kAutogradKernel, Arguments>::call));
  }

  // For a kernel that only calls other operators, which autograd and tracing then see.
  void define_composite(torch::Library& library) const {
    declare(library, c10::DispatchKey::CompositeImplicitAutograd);
  }

  // Differentiating it raises.
  void define_without_gradient(torch::Library& library) const {
    declare(library, c10::DispatchKey::CompositeExplicitAutograd);
    library.impl(name_, torch::dispatch(c10::DispatchKey::Autograd,
                                        torch::autograd::autogradNotImplementedFallback()));
  }

  // NOLINTBEGIN(modernize-use-nodiscard): Results may be void
  Results operator()(const Arguments& arguments) const {
    static const auto handle = c10::Dispatcher::singleton()
                                   .findSchemaOrThrow(c10::str("onepass::", name_).c_str(), "")
                                   .template typed<decltype(Flattened<kKernel, Arguments>::call)>();
    const auto call = [](const auto&... leaves) { return handle.call(leaves...); };
    if constexpr (HasFields<Results>) {
      Results results;
      leaves_of(results) = std::apply(call, leaves_of(arguments));
      return results;
    } else {
      return std::apply(call, leaves_of(arguments));
    }
  }

  Results below_autograd(const Arguments& arguments) const {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return (*this)(arguments);
  }

  // Autograd need see a backward operator only under create_graph=True.
  Results from_backward(const Arguments& arguments) const {
    return c10::GradMode::is_enabled() ? (*this)(arguments) : below_autograd(arguments);
  }
  // NOLINTEND(modernize-use-nodiscard)

 private:
  void declare(torch::Library& library, c10::DispatchKey key_of_kernel) const {
    const std::string schema = c10::str(name_, SchemaLeaves::of<Arguments>().as_arguments(), " -> ",
                                        SchemaLeaves::of<Results>().as_results());
    const std::vector<at::Tag> tags = tags_for(replay_);
    library.def(schema.c_str(), tags);
    library.impl(name_, torch::dispatch(key_of_kernel, &Flattened<kKernel, Arguments>::call));
  }

  const char* name_;
  Replay replay_;
};

}  // namespace onepass::ops
