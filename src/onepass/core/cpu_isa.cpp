#include "onepass/core/cpu_isa.h"

namespace onepass {

CpuIsa best_cpu_isa() {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool has_avx512 =
        __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return has_avx512 ? CpuIsa::kAvx512 : CpuIsa::kAvx2;
  }
#endif
  return CpuIsa::kBaseline;
}

const char* name_of(CpuIsa isa) {
  if (isa == CpuIsa::kBaseline) {
#ifdef __aarch64__
    return "neon";
#else
    return "baseline";
#endif
  }
  return isa == CpuIsa::kAvx2 ? "avx2" : "avx512";
}

}  // namespace onepass
