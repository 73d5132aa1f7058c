#include "cpu_kernels.h"

#include <gtest/gtest.h>

#include <array>
#include <string>
#include <tuple>
#include <vector>

namespace onepass {
namespace {

std::vector<CpuIsa> available_isas() {
  std::vector isas{CpuIsa::kBaseline, CpuIsa::kAvx2, CpuIsa::kAvx512};
  std::erase_if(isas, [](CpuIsa isa) { return isa > best_cpu_isa(); });
  return isas;
}

std::string variant_name(const testing::TestParamInfo<CpuKernels::ParamType>& info) {
  constexpr std::array kDTypes{"_float32", "_bfloat16", "_float16"};
  return std::string(name_of(std::get<0>(info.param))) +
         kDTypes[static_cast<size_t>(std::get<1>(info.param))];
}

INSTANTIATE_TEST_SUITE_P(, CpuKernels,
                         testing::Combine(testing::ValuesIn(available_isas()),
                                          testing::Values(DType::kFloat32, DType::kBFloat16,
                                                          DType::kFloat16)),
                         variant_name);

}  // namespace
}  // namespace onepass
