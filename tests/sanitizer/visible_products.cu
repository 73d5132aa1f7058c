// Preloaded under initcheck, which does not see the stores of cuBLAS's kernels for Hopper and so
// reports every read of a product. Before each product, this writes what cuBLAS is about to write.
// It writes NaNs, so that a value which cuBLAS then leaves alone still fails its test.
#include <cublasLt.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>

// Linking would bring in the toolkit's cuBLAS ahead of torch's, which is not in the global scope.
#define IN_CUBLAS(name) reinterpret_cast<decltype(&(name))>(dlsym(loaded_cublas(), #name))

namespace {

void* loaded_cublas() {
  static void* const library =
      dlopen(("libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR)).c_str(), RTLD_LAZY);
  return library;
}

__global__ void fill_with_nans(uint8_t* first, int64_t runs, int64_t run_bytes, int64_t stride) {
  for (int64_t run = blockIdx.x; run < runs; run += gridDim.x) {
    for (int64_t byte = threadIdx.x; byte < run_bytes; byte += blockDim.x) {
      first[run * stride + byte] = 0xFF;
    }
  }
}

int64_t attribute_of(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute) {
  int64_t value = 0;
  IN_CUBLAS(cublasLtMatrixLayoutGetAttribute)(layout, attribute, &value, sizeof(value), nullptr);
  return value;
}

void fill_result(void* result, cublasLtMatrixLayout_t layout, cudaStream_t stream) {
  uint32_t type = 0;
  IN_CUBLAS(cublasLtMatrixLayoutGetAttribute)(layout, CUBLASLT_MATRIX_LAYOUT_TYPE, &type,
                                              sizeof(type), nullptr);
  const int64_t element = type == CUDA_R_32F ? 4 : 2;
  const int64_t runs = attribute_of(layout, CUBLASLT_MATRIX_LAYOUT_COLS);
  fill_with_nans<<<std::min<int64_t>(runs, 1024), 256, 0, stream>>>(
      static_cast<uint8_t*>(result), runs,
      element * attribute_of(layout, CUBLASLT_MATRIX_LAYOUT_ROWS),
      element * attribute_of(layout, CUBLASLT_MATRIX_LAYOUT_LD));
}

// onepass puts beta on the device only when it is 0, or when what is added lies elsewhere.
bool overwrites_result(cublasLtMatmulDesc_t description, const void* beta) {
  int32_t mode = 0;
  IN_CUBLAS(cublasLtMatmulDescGetAttribute)(description, CUBLASLT_MATMUL_DESC_POINTER_MODE, &mode,
                                            sizeof(mode), nullptr);
  return mode == CUBLASLT_POINTER_MODE_DEVICE || *static_cast<const float*>(beta) == 0;
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): cuBLAS's are single letters
cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description,
                              const void* alpha, const void* left,
                              cublasLtMatrixLayout_t left_layout, const void* right,
                              cublasLtMatrixLayout_t right_layout, const void* beta,
                              const void* added, cublasLtMatrixLayout_t added_layout, void* result,
                              cublasLtMatrixLayout_t result_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  if (overwrites_result(description, beta)) {
    fill_result(result, result_layout, stream);
  }
  if (workspace_bytes > 0) {
    cudaMemsetAsync(workspace, 0xFF, workspace_bytes, stream);
  }
  return IN_CUBLAS(cublasLtMatmul)(handle, description, alpha, left, left_layout, right,
                                   right_layout, beta, added, added_layout, result, result_layout,
                                   algorithm, workspace, workspace_bytes, stream);
}
