// Preloaded, it makes cuBLASLt offer onepass no algorithm, as it may for bfloat16 on sm_75. torch's
// own calls go through.
#include <dlfcn.h>

#include <string_view>

namespace {

int refusals = 0;

}  // namespace

extern "C" int count_refusals() { return refusals; }

// NOLINTNEXTLINE(readability-identifier-naming): cuBLAS's name
extern "C" int cublasLtMatmulAlgoGetHeuristic(void* handle, void* product, void* a, void* b,
                                              void* c, void* d, void* preference, int wanted,
                                              void* ranking, int* found) {
  constexpr int kNotSupported = 15;
  Dl_info caller{};
  if (dladdr(__builtin_return_address(0), &caller) != 0 &&
      std::string_view(caller.dli_fname).find("libonepass_kernels") != std::string_view::npos) {
    ++refusals;
    return kNotSupported;
  }
  void* library = dlopen("libcublasLt.so.13", RTLD_LAZY | RTLD_NOLOAD);
  library = library != nullptr ? library : dlopen("libcublasLt.so.12", RTLD_LAZY | RTLD_NOLOAD);
  const auto real = reinterpret_cast<decltype(&cublasLtMatmulAlgoGetHeuristic)>(
      dlsym(library, "cublasLtMatmulAlgoGetHeuristic"));
  return real(handle, product, a, b, c, d, preference, wanted, ranking, found);
}
