#pragma once

#include <ATen/core/ivalue.h>

#include <utility>

namespace onepass::ops {

// A schema's `str`. The oldest torches have a view class of their own, which the newest have lost.
using SchemaString = decltype(std::declval<c10::IValue>().toStringView());

}  // namespace onepass::ops
