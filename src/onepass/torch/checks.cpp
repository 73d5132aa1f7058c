#include "onepass/torch/checks.h"

#include <c10/core/GradMode.h>

#include <algorithm>

namespace onepass::ops {

std::string Argument::label() const {
  return c10::str("onepass.", op_, ": ", name_, position_ < 0 ? "" : c10::str("[", position_, "]"));
}

const Argument& Argument::has_dtype(std::initializer_list<at::ScalarType> dtypes,
                                    const char* wanted) const {
  TORCH_CHECK_TYPE(tensor_.defined(), label(), " is None, expected a tensor");
  TORCH_CHECK_TYPE(tensor_.layout() == at::kStrided && !tensor_.is_nested(), label(),
                   " has layout ", tensor_.is_nested() ? "Nested" : c10::str(tensor_.layout()),
                   ", expected a dense tensor");
  TORCH_CHECK_TYPE(std::ranges::find(dtypes, tensor_.scalar_type()) != dtypes.end(), label(),
                   " has dtype ", c10::getDtypeNames(tensor_.scalar_type()).first, ", expected ",
                   wanted);
  return *this;
}

const Argument& Argument::is_float() const {
  return has_dtype({at::kFloat, at::kBFloat16, at::kHalf}, "float32, bfloat16 or float16");
}

const Argument& Argument::is_integer() const {
  return has_dtype({at::kLong, at::kInt, at::kShort, at::kChar, at::kByte},
                   "integers, such as int64");
}

const Argument& Argument::is_real() const {
  return has_dtype({at::kFloat, at::kBFloat16, at::kHalf, at::kDouble, at::kLong, at::kInt,
                    at::kShort, at::kChar, at::kByte, at::kBool},
                   "real numbers");
}

const Argument& Argument::is_on(at::Device device, const char* beside) const {
  TORCH_CHECK_VALUE(tensor_.device() == device, label(), " is on ", tensor_.device(), ", expected ",
                    device, " like ", beside);
  return *this;
}

const Argument& Argument::is_single() const {
  return has_shape(tensor_.sym_numel() == 1, "a single element");
}

const Argument& Argument::needs_no_gradient() const {
  TORCH_CHECK_VALUE(!is_differentiated(tensor_), label(),
                    " requires a gradient, which this operator does not give; detach it");
  return *this;
}

bool is_differentiated(const at::Tensor& tensor) {
  return (tensor.requires_grad() && c10::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
}

void check_saved(const char* op, const char* name, const at::Tensor& tensor,
                 c10::SymIntArrayRef sizes, at::Device device) {
  Argument(op, name, tensor)
      .has_dtype({at::kFloat}, "float32")
      .is_on(device, "the inputs")
      .has_shape(tensor.sym_sizes().equals(sizes), sizes);
}

}  // namespace onepass::ops
