# Hands a wheel's kernels, which are built once, to the builds of its layers (wheel_layer.cmake).
if(ONEPASS_NO_FUSED_HEAD_REASON AND NOT cutlass_headers)
  message(FATAL_ERROR "A wheel needs CUTLASS's headers, and they were not found.")
endif()

export(TARGETS onepass_kernels NAMESPACE onepass_ FILE kernels_target.cmake)
file(CONFIGURE OUTPUT kernels.cmake @ONLY CONTENT [[
include("${CMAKE_CURRENT_LIST_DIR}/kernels_target.cmake")
set_target_properties(onepass_kernels PROPERTIES SYSTEM OFF)
add_library(CUDA::cudart INTERFACE IMPORTED)
target_include_directories(CUDA::cudart INTERFACE "@CUDAToolkit_INCLUDE_DIRS@")
target_link_libraries(CUDA::cudart INTERFACE "@CUDA_cudart_LIBRARY@")
set(ONEPASS_WITH_CUDA ON)
set(NVCC_VERSION "@NVCC_VERSION@")
set(CMAKE_CUDA_ARCHITECTURES "@CMAKE_CUDA_ARCHITECTURES@")
set(ONEPASS_NO_FUSED_HEAD_REASON "@ONEPASS_NO_FUSED_HEAD_REASON@")
]])
