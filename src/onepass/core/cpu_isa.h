// Choosing an instruction set at run time.
#pragma once

#include <cstdint>
#include <type_traits>

namespace onepass {

// Each includes the ones before it. The baseline is SSE2 on x86-64 and NEON on Arm.
enum class CpuIsa : uint8_t { kBaseline, kAvx2, kAvx512 };

CpuIsa best_cpu_isa();
const char* name_of(CpuIsa isa);

// Calls `body` with `isa` as a compile-time constant.
template <typename Body>
decltype(auto) with_isa([[maybe_unused]] CpuIsa isa, const Body& body) {
#ifdef __x86_64__
  if (isa == CpuIsa::kAvx512) {
    return body(std::integral_constant<CpuIsa, CpuIsa::kAvx512>{});
  }
  if (isa == CpuIsa::kAvx2) {
    return body(std::integral_constant<CpuIsa, CpuIsa::kAvx2>{});
  }
#endif
  return body(std::integral_constant<CpuIsa, CpuIsa::kBaseline>{});
}

}  // namespace onepass
