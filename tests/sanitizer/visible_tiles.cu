// Preloaded under initcheck, which does not see the fused head's stores either: they go through
// Hopper's copy engine. When a result is described to that engine, this fills it with NaNs.
#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#define IN_LIBRARY(library, name) \
  reinterpret_cast<decltype(&(name))>(dlsym(dlopen(library, RTLD_LAZY), #name))
#define IN_DRIVER(name) IN_LIBRARY("libcuda.so.1", name)

namespace {

constexpr cuuint32_t kRowsOfAStore = 16;  // operands are loaded in taller boxes

// A rescue describes the same result again, and rewrites only some of its rows.
bool is_described_again(CUdeviceptr address, const cuuint64_t* sizes) {
  static std::tuple<uint64_t, CUdeviceptr, cuuint64_t, cuuint64_t> last;
  uint64_t allocation = 0;
  IN_DRIVER(cuPointerGetAttribute)(&allocation, CU_POINTER_ATTRIBUTE_BUFFER_ID, address);
  const std::tuple now{allocation, address, sizes[0], sizes[1]};
  return std::exchange(last, now) == now;
}

CUresult describe(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                  const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                  const cuuint32_t* steps, CUtensorMapInterleave interleave,
                  CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                  CUtensorMapFloatOOBfill outside) {
  const auto address = reinterpret_cast<CUdeviceptr>(data);
  if (rank == 2 && box[1] == kRowsOfAStore && !is_described_again(address, sizes)) {
    IN_DRIVER(cuCtxSynchronize)();
    IN_DRIVER(cuMemsetD2D16_v2)(address, strides[0], 0xFFFF, sizes[0], sizes[1]);
    IN_DRIVER(cuCtxSynchronize)();
  }
  return IN_DRIVER(cuTensorMapEncodeTiled)(map, type, rank, data, sizes, strides, box, steps,
                                           interleave, swizzle, promotion, outside);
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): CUDA's are in another style
cudaError_t cudaGetDriverEntryPointByVersion(
    const char* symbol, void** function, unsigned version,
    unsigned long long flags,  // NOLINT(google-runtime-int)
    cudaDriverEntryPointQueryResult* status) {
  const std::string runtime = "libcudart.so." + std::to_string(CUDART_VERSION / 1000);
  const cudaError_t error = IN_LIBRARY(runtime.c_str(), cudaGetDriverEntryPointByVersion)(
      symbol, function, version, flags, status);
  if (std::string_view(symbol) == "cuTensorMapEncodeTiled") {
    *function = reinterpret_cast<void*>(&describe);
  }
  return error;
}
