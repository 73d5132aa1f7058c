#pragma once

#include <pybind11/pybind11.h>

namespace onepass {

void bind_optimizer(pybind11::module_& module);

}  // namespace onepass
