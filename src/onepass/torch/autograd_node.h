// Gives an operator's results their gradient. The operator describes its derivative in a struct:
//
//   struct Derivative : Node<Derivative> {
//     using Inputs = ...;   // the tensors that get gradients
//     using Outputs = ...;  // the results that take them
//     using Saved = ...;    // what backward needs
//     static Inputs gradients(Saved saved, Outputs upstream, const Needs<Inputs>& needs);
//   };
//
// Each of the three is a struct of fields (fields.h), or a single leaf. The leaves of Outputs are
// tensors. Those of Inputs are tensors, undefined where an argument is absent, or vectors of them.
// Other arguments and results go round autograd, which would spend host time on each.
#pragma once

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <tuple>
#include <utility>

#include "onepass/torch/fields.h"
#include "onepass/torch/saved_values.h"

namespace onepass::ops {

template <typename T>
inline constexpr size_t kLeafCount = std::tuple_size_v<Leaves<T>>;

// Where the tensors of each leaf begin in autograd's flat list, and then where that list ends.
template <typename T>
using LeafStarts = std::array<int64_t, kLeafCount<T> + 1>;

// Which gradients this backward pass asks for: `needs(&Inputs::weight)`. What is returned for
// the others is dropped.
template <typename Inputs>
class Needs {
 public:
  Needs(const AutogradContext* ctx, const LeafStarts<Inputs>& starts)
      : ctx_(ctx), starts_(starts) {}

  // For a field with several tensors, whether any is needed.
  template <typename Field, typename Owner>
  bool operator()(Field Owner::* field) const {
    Inputs probe;
    const void* first_leaf = &std::get<0>(leaves_of(probe.*field));
    const auto addresses = std::apply(
        [](auto&... leaves) { return std::array<const void*, sizeof...(leaves)>{&leaves...}; },
        leaves_of(probe));
    const auto first = std::ranges::find(addresses, first_leaf) - addresses.begin();
    return ctx_->needs_input_grad({{starts_[first], starts_[first + kLeafCount<Field>]}});
  }

 private:
  const AutogradContext* ctx_;
  const LeafStarts<Inputs>& starts_;
};

// What backward is given for an output that the loss did not use.
enum class UnusedOutput : uint8_t { kZeros, kUndefined };

inline void move_into(variable_list& list, Tensor& tensor) {
  if (tensor.defined()) {
    list.push_back(std::move(tensor));
  }
}

inline void move_into(variable_list& list, variable_list& tensors) {
  std::ranges::move(tensors, std::back_inserter(list));
}

// What forward has already done. Autograd does not look for inputs in a struct.
template <typename Outputs>
struct FinishedForward {
  SavedWriter& saved;
  const Outputs& outputs;
  UnusedOutput unused;
};

template <typename Derivative>
struct Node : torch::autograd::Function<Derivative> {
  template <typename Outputs>
  static auto forward(AutogradContext* ctx, TensorList /*inputs*/,
                      const FinishedForward<Outputs>& done) {
    done.saved.hand_to(ctx);
    ctx->set_materialize_grads(done.unused == UnusedOutput::kZeros);
    if constexpr (HasFields<Outputs>) {
      return std::apply([](const auto&... leaves) { return variable_list{leaves...}; },
                        leaves_of(done.outputs));
    } else {
      return done.outputs;
    }
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& of_outputs) {
    using Inputs = Derivative::Inputs;
    SavedReader reader(ctx);
    LeafStarts<Inputs> starts{};
    typename Derivative::Saved saved;
    typename Derivative::Outputs upstream;
    for (int64_t& start : starts) {
      reader.read(start);
    }
    for_each_leaf(saved, [&](auto& leaf) { reader.read(leaf); });
    auto next_output = of_outputs.begin();
    for_each_leaf(upstream, [&](Tensor& leaf) { leaf = *next_output++; });

    Inputs found =
        Derivative::gradients(std::move(saved), std::move(upstream), Needs<Inputs>(ctx, starts));

    variable_list of_inputs;
    of_inputs.reserve(starts.back() + 1);
    auto next_start = starts.begin();
    for_each_leaf(found, [&](auto& leaf) {
      move_into(of_inputs, leaf);
      of_inputs.resize(*++next_start);  // the input may be absent, or its gradient left out
    });
    for (size_t input = 0; input < of_inputs.size(); ++input) {
      if (of_inputs[input].defined() && !ctx->needs_input_grad(input)) {
        of_inputs[input].reset();
      }
    }
    of_inputs.emplace_back();  // for the FinishedForward
    return of_inputs;
  }

 private:
  Node() = default;
  friend Derivative;
};

// Makes `outputs`, which were found below autograd, depend on `inputs`.
template <typename Derivative>
void add_node(typename Derivative::Inputs inputs, typename Derivative::Outputs& outputs,
              typename Derivative::Saved saved, UnusedOutput unused = UnusedOutput::kZeros) {
  constexpr size_t kInputLeaves = kLeafCount<typename Derivative::Inputs>;
  SavedWriter writer(kInputLeaves + kLeafCount<typename Derivative::Saved>);
  variable_list flat_inputs;
  flat_inputs.reserve(kInputLeaves);
  for_each_leaf(inputs, [&](auto& leaf) {
    writer.write(std::ssize(flat_inputs));
    move_into(flat_inputs, leaf);
  });
  writer.write(std::ssize(flat_inputs));
  for_each_leaf(saved, [&](auto& leaf) { writer.write(std::move(leaf)); });

  using Outputs = Derivative::Outputs;
  auto recorded =
      Derivative::apply(TensorList(flat_inputs), FinishedForward<Outputs>{writer, outputs, unused});
  if constexpr (HasFields<Outputs>) {
    auto next_output = recorded.begin();
    for_each_leaf(outputs, [&](Tensor& leaf) { leaf = std::move(*next_output++); });
  } else {
    outputs = std::move(recorded);
  }
}

}  // namespace onepass::ops
