// An operator's schema, written from the fields of its arguments and results.
#pragma once

#include <ATen/core/ivalue.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "onepass/torch/fields.h"

namespace onepass::ops {

// The types that a leaf may have. For any other, the compiler finds only the deleted one.
template <typename T>
const char* schema_type(const T*) = delete;
inline const char* schema_type(const Tensor* /*leaf*/) { return "Tensor"; }
inline const char* schema_type(const OptionalTensor* /*leaf*/) { return "Tensor?"; }
inline const char* schema_type(const TensorList* /*leaf*/) { return "Tensor[]"; }
inline const char* schema_type(const std::vector<Tensor>* /*leaf*/) { return "Tensor[]"; }
inline const char* schema_type(const bool* /*leaf*/) { return "bool"; }
inline const char* schema_type(const std::array<bool, 2>* /*leaf*/) { return "bool[2]"; }
inline const char* schema_type(const int64_t* /*leaf*/) { return "int"; }
inline const char* schema_type(const std::optional<int64_t>* /*leaf*/) { return "int?"; }
inline const char* schema_type(const SymInt* /*leaf*/) { return "SymInt"; }
inline const char* schema_type(const NumberList<SymInt>* /*leaf*/) { return "SymInt[]"; }
inline const char* schema_type(const double* /*leaf*/) { return "float"; }
inline const char* schema_type(const std::optional<double>* /*leaf*/) { return "float?"; }
inline const char* schema_type(const NumberList<double>* /*leaf*/) { return "float[]"; }
inline const char* schema_type(const std::string* /*leaf*/) { return "str"; }
inline const char* schema_type(const at::ScalarType* /*leaf*/) { return "ScalarType"; }
inline const char* schema_type(const at::Device* /*leaf*/) { return "Device"; }

// One side of a schema's arrow.
class SchemaLeaves {
 public:
  template <typename T>
  static SchemaLeaves of() {
    SchemaLeaves leaves;
    if constexpr (!std::is_void_v<T>) {
      leaves.add<T>("", "");
    }
    return leaves;
  }

  // ONEPASS_FIELDS calls this for each field, with its default if it has one.
  template <typename T, typename... Default>
  void add(std::string_view spelling, std::string_view name, const Default&... default_value) {
    if constexpr (HasFields<T>) {
      T::describe_fields(*this);
    } else {
      leaves_.push_back({schema_type(static_cast<const T*>(nullptr)), spelling, name,
                         std::optional<c10::IValue>(c10::IValue(default_value)...)});
    }
  }

  [[nodiscard]] std::string as_arguments() const;  // "(Tensor input, bool is_max=False)"
  [[nodiscard]] std::string as_results() const;    // "(Tensor, Tensor)"

 private:
  struct Leaf {
    std::string_view type, spelling, name;
    std::optional<c10::IValue> default_value;
  };

  std::vector<Leaf> leaves_;
};

}  // namespace onepass::ops
