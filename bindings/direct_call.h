#pragma once

#include <pybind11/pybind11.h>

namespace onepass {

void bind_direct_call(pybind11::module_& module);

}  // namespace onepass
