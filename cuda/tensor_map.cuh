// Describes a matrix to Hopper's copy engine, which moves boxes of it to and from shared memory.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>
#include <cstdint>

#include "launch.cuh"
#include "onepass/core/array_view.h"

namespace onepass::cuda {

// A box's rows are 128 bytes, and lie in shared memory in the order that the tensor cores read.
inline constexpr int kBoxColumns = 64;

// Of bfloat16. The address and the stride are multiples of 16 bytes.
struct AlignedMatrix {
  const void* data;
  int64_t rows, columns, stride;
};

inline AlignedMatrix aligned(const StridedView<const void, 2>& matrix) {
  return {matrix.data, matrix.sizes[0], matrix.sizes[1], matrix.strides[0]};
}

inline AlignedMatrix aligned(const RowsView<void>& matrix) {
  return {matrix.data, matrix.rows, matrix.columns, matrix.offsets[1]};
}

// Reading past the matrix gives zeros, and nothing is written there.
inline CUtensorMap tensor_map(const AlignedMatrix& matrix, int box_rows) {
  // Asked of the runtime, so that the library loads on a machine with no driver.
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "finding the driver's tensor maps");
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault),
          "finding the driver's tensor maps");
#endif
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  // A single row has no stride of its own.
  const int64_t stride = matrix.rows > 1 ? matrix.stride : ceil_div(matrix.columns, 8) * 8;
  const auto stride_bytes = static_cast<cuuint64_t>(stride * 2);
  const std::array sizes{static_cast<cuuint64_t>(narrow(matrix.columns)),
                         static_cast<cuuint64_t>(narrow(matrix.rows))};
  const std::array<cuuint32_t, 2> box{kBoxColumns, static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  CUtensorMap map{};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<void*>(matrix.data),
             sizes.data(), &stride_bytes, box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail("describing a matrix to the GPU failed with error ", static_cast<int>(status));
  }
  return map;
}

}  // namespace onepass::cuda
