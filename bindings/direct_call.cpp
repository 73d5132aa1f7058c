// The operators of a training step without torch.ops, whose boxing of their many arguments shows in
// a small step. Calls still go through the dispatcher, so autograd and dispatch modes see no
// difference.
#include "direct_call.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "onepass/torch/schema_string.h"

namespace onepass {
namespace {

namespace py = pybind11;
using at::Tensor;
using c10::SymInt;
using c10::SymIntArrayRef;
using In = const Tensor&;
using Optional = const std::optional<Tensor>&;
using List = at::TensorList;

// What pybind11 converts to, for each type in an operator's signature.
template <typename Argument>
struct Converted {
  using Type = Argument;
  static const auto& pass(std::remove_reference_t<Type>& value) { return value; }
};

template <>
struct Converted<SymInt> {
  using Type = int64_t;
  static SymInt pass(Type value) { return value; }
};

template <typename Element>
struct Converted<c10::ArrayRef<Element>> {
  using Type = const std::vector<Element>&;
  static c10::ArrayRef<Element> pass(Type values) { return values; }
};

template <>
struct Converted<SymIntArrayRef> {
  using Type = const std::vector<int64_t>&;
  static SymIntArrayRef pass(Type values) { return c10::fromIntArrayRefSlow(values); }
};

template <typename Argument>
using ConvertedType = Converted<Argument>::Type;

// The dispatcher checks the signature against the operator's when the module loads.
template <typename Result, typename... Arguments>
void bind(py::module_& module, const char* name) {
  const auto handle = c10::Dispatcher::singleton()
                          .findSchemaOrThrow(("onepass::" + std::string(name)).c_str(), "")
                          .typed<Result(Arguments...)>();
  module.def(name, [handle](ConvertedType<Arguments>... arguments) {
    HANDLE_TH_ERRORS
    const py::gil_scoped_release no_gil;
    return handle.call(Converted<Arguments>::pass(arguments)...);
    END_HANDLE_TH_ERRORS_PYBIND
  });
  // For any other types, torch.ops converts them or names the wrong one.
  module.def(name, [name](const py::args& args) {
    return py::module_::import("torch").attr("ops").attr("onepass").attr(name).attr("default")(
        *args);
  });
}

template <typename Result, typename... Others>
void bind_with_camera(py::module_& module, const char* name) {
  bind<Result, In, In, In, In, In, Optional, Optional, Optional, SymInt, SymInt, SymIntArrayRef,
       Others...>(module, name);
}

}  // namespace

void bind_direct_call(py::module_& module) {
  bind_with_camera<Tensor, bool>(module, "isp_apply");
  bind_with_camera<
      std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>, List,
      Optional, In, Optional, double, ops::SchemaString, at::ArrayRef<double>, bool, Optional,
      bool>(module, "isp_camera_loss");
}

}  // namespace onepass
