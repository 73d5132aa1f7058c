// Argument checks. Each error names the operator, the argument, what it was and what was wanted.
// Shapes are read symbolically, so that torch.compile does not specialise on them.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <initializer_list>
#include <string>

namespace onepass::ops {

class Argument {
 public:
  Argument(const char* op, const char* name, const at::Tensor& tensor, int64_t position = -1)
      : op_(op), name_(name), position_(position), tensor_(tensor) {}

  // NOLINTBEGIN(modernize-use-nodiscard): the result is only for chaining
  const Argument& is_float() const;  // float32, bfloat16 or float16
  const Argument& is_integer() const;
  const Argument& is_real() const;  // any of those, float64 or bool
  const Argument& has_dtype(std::initializer_list<at::ScalarType> dtypes, const char* wanted) const;
  const Argument& is_on(at::Device device, const char* beside) const;
  const Argument& is_single() const;
  // Autograd would otherwise treat it as a constant without a word.
  const Argument& needs_no_gradient() const;

  // `wanted` is printed only on failure.
  template <typename... Wanted>
  const Argument& has_shape(bool is_right, const Wanted&... wanted) const {
    TORCH_CHECK_VALUE(is_right, label(), " has shape ", tensor_.sym_sizes(), ", expected ",
                      wanted...);
    return *this;
  }
  // NOLINTEND(modernize-use-nodiscard)

  // "onepass.multi_tensor.scale_: tensors[3]"
  [[nodiscard]] std::string label() const;

 private:
  const char* op_;
  const char* name_;
  int64_t position_;
  const at::Tensor& tensor_;
};

// Whether it requires a gradient now, or has a forward-mode tangent.
bool is_differentiated(const at::Tensor& tensor);

// For a float32 tensor that forward made for backward, which is an operator that anyone can call.
void check_saved(const char* op, const char* name, const at::Tensor& tensor,
                 c10::SymIntArrayRef sizes, at::Device device);

}  // namespace onepass::ops
