// Structs whose fields can be walked. An operator's arguments, results and saved values are such
// structs, so each field is listed once and is then used by name:
//
//   struct Arguments {
//     ONEPASS_FIELDS((CameraTables, tables),  // another such struct
//                    (OptionalTensor, mask),
//                    (bool, with_gradient, false));  // with a default
//   };
//
// This declares ordinary members. registration.h makes the operator's schema and its signature for
// the dispatcher from them, and autograd_node.h saves them and orders their gradients. To torch, a
// struct is its *leaves*: its fields in order, with each inner struct replaced by its own leaves.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <optional>
#include <tuple>
#include <type_traits>

namespace onepass::ops {

using at::Tensor;
using at::TensorList;
using c10::SymInt;
using OptionalTensor = std::optional<Tensor>;

// A schema's `SymInt[]` or `float[]`.
template <typename Number>
using NumberList = c10::SmallVector<Number, 6>;

// Marks for an argument's type. The schema reads them from how the field spells that type.
template <typename T>
using Written = T;  // the operator changes its values
template <typename T>
using Keyword = T;  // it and the arguments after it are keyword-only

template <typename T>
concept HasFields = requires { T::kHasFields; };

// A tuple of references. Anything without fields is its own single leaf.
template <typename T>
auto leaves_of(T& value) {
  if constexpr (HasFields<T>) {
    return T::tie_leaves(value);
  } else {
    return std::tie(value);
  }
}

template <typename T>
using Leaves = decltype(leaves_of(std::declval<T&>()));

template <typename T, typename Visit>
void for_each_leaf(T& value, const Visit& visit) {
  std::apply([&](auto&... leaves) { (visit(leaves), ...); }, leaves_of(value));
}

// Every field is given one, or GCC would warn about initialisers that leave it out.
template <typename T, typename... Default>
T initial_value(const Default&... default_value) {
  return T(default_value...);
}

inline OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

}  // namespace onepass::ops

#define ONEPASS_FIELDS(...)                                                             \
  ONEPASS_FOR_EACH(ONEPASS_DECLARE_FIELD, __VA_ARGS__)                                  \
  static auto tie_leaves(auto& self) {                                                  \
    return std::tuple_cat(ONEPASS_FOR_EACH(ONEPASS_TIE_FIELD, __VA_ARGS__) std::tie()); \
  }                                                                                     \
  static void describe_fields(auto& schema) {                                           \
    ONEPASS_FOR_EACH(ONEPASS_DESCRIBE_FIELD, __VA_ARGS__)                               \
  }                                                                                     \
  static constexpr bool kHasFields = true

// NOLINTBEGIN(bugprone-macro-parentheses): types and names cannot take them
#define ONEPASS_DECLARE_FIELD(Type, name, ...) \
  Type name = ::onepass::ops::initial_value<Type>(__VA_ARGS__);
#define ONEPASS_TIE_FIELD(Type, name, ...) ::onepass::ops::leaves_of(self.name),
#define ONEPASS_DESCRIBE_FIELD(Type, name, ...) \
  schema.template add<Type>(#Type, #name __VA_OPT__(, Type(__VA_ARGS__)));

// Puts `macro` before each of up to 40 parenthesised lists. A macro cannot call itself, so each
// step leaves the next one half written, and one more scan of the text completes it.
#define ONEPASS_FOR_EACH(macro, ...) ONEPASS_SCAN_OFTEN(ONEPASS_STEP(macro, __VA_ARGS__))
#define ONEPASS_STEP(macro, first, ...) \
  macro first __VA_OPT__(ONEPASS_NEXT_STEP ONEPASS_NO_ARGUMENTS(macro, __VA_ARGS__))
// NOLINTEND(bugprone-macro-parentheses)
#define ONEPASS_NEXT_STEP() ONEPASS_STEP
#define ONEPASS_NO_ARGUMENTS ()
#define ONEPASS_SCAN_OFTEN(...) ONEPASS_SCAN_13(ONEPASS_SCAN_13(ONEPASS_SCAN_13(__VA_ARGS__)))
#define ONEPASS_SCAN_13(...) ONEPASS_SCAN_4(ONEPASS_SCAN_4(ONEPASS_SCAN_4(__VA_ARGS__)))
#define ONEPASS_SCAN_4(...) ONEPASS_SCAN(ONEPASS_SCAN(ONEPASS_SCAN(__VA_ARGS__)))
#define ONEPASS_SCAN(...) __VA_ARGS__
