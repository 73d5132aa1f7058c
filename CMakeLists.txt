cmake_minimum_required(VERSION 3.25)
project(onepass VERSION 0.1.0 LANGUAGES CXX)

# pip builds the Python package, and plain CMake the photo tool. Neither needs the other's libraries.
string(COMPARE NOTEQUAL "${SKBUILD}" "" is_pip)
string(COMPARE EQUAL "${SKBUILD}" "" is_plain_cmake)
option(ONEPASS_TORCH "Build the torch operators and the Python module" ${is_pip})
option(ONEPASS_TOOL "Build onepass-isp" ${is_plain_cmake})
set(ONEPASS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO where that is possible")
option(ONEPASS_TESTS "Build the C++ tests" OFF)
option(ONEPASS_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${ONEPASS_WERROR})

include(cmake/simd.cmake)
if(ONEPASS_TORCH)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  include(cmake/torch.cmake)
  include(cmake/cuda.cmake)
  add_compile_definitions(_GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(ONEPASS_TESTS)
  enable_testing()
endif()

# The kernels that the tool needs, apart so that it does not wait for the others to compile.
add_library(onepass_camera_kernels STATIC
  src/onepass/core/cpu_isa.cpp
  src/onepass/isp/apply_cpu.cpp
  src/onepass/isp/recast_cpu.cpp)
target_include_directories(onepass_camera_kernels PUBLIC src)
onepass_add_simd_sources(onepass_camera_kernels
  src/onepass/isp/apply_simd.cpp
  src/onepass/isp/recast_simd.cpp)
# Packing the results of table look-ups into registers is slower than storing them one by one.
set_source_files_properties(src/onepass/isp/recast_simd.cpp PROPERTIES
  COMPILE_OPTIONS -fno-tree-vectorize)

# Calibration files, for the Python package and for programs without torch.
add_library(onepass_calibration STATIC
  src/onepass/calibration/calibration.cpp
  src/onepass/calibration/document.cpp
  src/onepass/calibration/file_format.cpp
  src/onepass/calibration/look.cpp
  src/onepass/calibration/ppisp_format.cpp)
target_include_directories(onepass_calibration PUBLIC src)

if(ONEPASS_TOOL)
  add_subdirectory(src/onepass/calibration/fit)
  add_subdirectory(src/tool)
  if(ONEPASS_TESTS)
    add_subdirectory(tests/cpp/fit)
    add_executable(copy_photos EXCLUDE_FROM_ALL benchmarks/photo_tool/copy_photos.cpp)
    target_link_libraries(copy_photos PRIVATE onepass_photo_files)
  endif()
endif()
if(NOT ONEPASS_TORCH)
  return()
endif()

# All the kernels, free of torch.
add_library(onepass_kernels STATIC
  src/onepass/core/host_memory.cpp
  src/onepass/isp/controller_cpu.cpp
  src/onepass/isp/photometric_cpu.cpp
  src/onepass/isp/regularizer_cpu.cpp
  src/onepass/losses/copy_rows_cpu.cpp
  src/onepass/losses/cross_entropy_cpu.cpp
  src/onepass/losses/tokens_cpu.cpp
  src/onepass/multi_tensor/kernels_cpu.cpp
  src/onepass/multi_tensor/update_cpu.cpp)
target_link_libraries(onepass_kernels PUBLIC onepass_camera_kernels)
onepass_add_simd_sources(onepass_kernels
  src/onepass/isp/cell_simd.cpp
  src/onepass/isp/photometric_simd.cpp
  src/onepass/losses/copy_rows_simd.cpp
  src/onepass/losses/cross_entropy_simd.cpp
  src/onepass/multi_tensor/chunk_simd.cpp
  src/onepass/multi_tensor/update_simd.cpp)

# The operators, for Python and for libtorch programs.
find_package(OpenMP REQUIRED COMPONENTS CXX)  # at::parallel_for is inline, and serial without it
add_library(onepass_torch SHARED
  src/onepass/torch/adam.cpp
  src/onepass/torch/build.cpp
  src/onepass/torch/checks.cpp
  src/onepass/torch/isp_apply.cpp
  src/onepass/torch/isp_arguments.cpp
  src/onepass/torch/isp_camera_loss.cpp
  src/onepass/torch/isp_controller.cpp
  src/onepass/torch/isp_photometric.cpp
  src/onepass/torch/isp_regularizer.cpp
  src/onepass/torch/l2_norm.cpp
  src/onepass/torch/losses/cross_entropy.cpp
  src/onepass/torch/losses/head_arguments.cpp
  src/onepass/torch/losses/head_passes.cpp
  src/onepass/torch/losses/head_plan.cpp
  src/onepass/torch/losses/head_products.cpp
  src/onepass/torch/losses/linear_cross_entropy.cpp
  src/onepass/torch/losses/settings.cpp
  src/onepass/torch/losses/shards.cpp
  src/onepass/torch/ownership.cpp
  src/onepass/torch/scale.cpp
  src/onepass/torch/tensor_list.cpp
  src/onepass/torch/total_norm.cpp)
target_include_directories(onepass_torch INTERFACE src)
target_precompile_headers(onepass_torch PRIVATE src/onepass/torch/registration.h)
target_link_libraries(onepass_torch PUBLIC torch::cpu PRIVATE onepass_kernels OpenMP::OpenMP_CXX)

if(ONEPASS_WITH_CUDA)
  add_library(onepass_cuda STATIC
    cuda/isp/apply.cu
    cuda/isp/controller.cu
    cuda/isp/photometric.cu
    cuda/isp/regularizer.cu
    cuda/losses/copy_rows.cu
    cuda/losses/cross_entropy.cu
    cuda/losses/multiply.cu
    cuda/losses/resident_rows.cu
    cuda/losses/tokens.cu
    cuda/multi_tensor/kernels.cu
    cuda/multi_tensor/update.cu)
  target_include_directories(onepass_cuda PRIVATE cuda src)
  target_compile_options(onepass_cuda PRIVATE --expt-relaxed-constexpr)
  target_link_libraries(onepass_cuda PUBLIC CUDA::cudart CUDA::cublasLt)
  target_compile_definitions(onepass_torch PRIVATE ONEPASS_WITH_CUDA)
  target_link_libraries(onepass_torch PRIVATE onepass_cuda torch::cuda)
endif()

onepass_ask_python(pybind11_DIR -m pybind11 --cmakedir)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_C NO_EXTRAS
  bindings/calibration.cpp
  bindings/direct_call.cpp
  bindings/module.cpp
  bindings/optimizer.cpp)
target_link_libraries(_C PRIVATE onepass_torch onepass_calibration onepass_kernels torch::python)
# torch's own libraries need no path: `import torch` has loaded them.
set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN")

configure_file(cmake/_build_info.py.in _build_info.py @ONLY)
install(TARGETS _C onepass_torch LIBRARY DESTINATION onepass)
install(FILES "${PROJECT_BINARY_DIR}/_build_info.py" DESTINATION onepass)

if(ONEPASS_TESTS)
  add_subdirectory(tests/cpp)
endif()
