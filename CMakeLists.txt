# The tool is built with the system's CMake, which is 3.22 on Ubuntu 22.04.
cmake_minimum_required(VERSION 3.22...3.25)
project(onepass VERSION 0.1.0 LANGUAGES CXX)

# pip builds the libraries and the Python package, and plain CMake by default the photo tool.
# Neither needs what the other does.
include(CMakeDependentOption)
string(COMPARE NOTEQUAL "${SKBUILD}" "" is_pip)
string(COMPARE EQUAL "${SKBUILD}" "" is_plain_cmake)
option(ONEPASS_TOOL "Build onepass-isp" ${is_plain_cmake})
option(ONEPASS_TORCH "Build onepass::torch, for the torch that Python has" ${is_pip})
cmake_dependent_option(ONEPASS_KERNELS "Build onepass::kernels" OFF "NOT ONEPASS_TORCH" ON)
set(ONEPASS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO where that is possible")
option(ONEPASS_TESTS "Build the C++ tests" OFF)
option(ONEPASS_WERROR "Treat warnings as errors" OFF)

if(ONEPASS_KERNELS)
  cmake_minimum_required(VERSION 3.25)
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${ONEPASS_WERROR})

include(cmake/simd.cmake)
if(ONEPASS_TORCH)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  include(cmake/torch.cmake)
  add_compile_definitions(${TORCH_ABI_DEFINITION})
endif()
if(ONEPASS_KERNELS)
  include(cmake/cuda.cmake)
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

add_subdirectory(src/onepass/calibration)

if(ONEPASS_TOOL)
  add_subdirectory(src/onepass/calibration/fit)
  add_subdirectory(src/tool)
  if(ONEPASS_TESTS)
    add_subdirectory(tests/cpp/fit)
    add_executable(copy_photos EXCLUDE_FROM_ALL benchmarks/photo_tool/copy_photos.cpp)
    target_link_libraries(copy_photos PRIVATE onepass_photo_files)
  endif()
endif()
if(NOT ONEPASS_KERNELS)
  return()
endif()

# All the kernels, free of torch.
add_library(onepass_kernels SHARED
  src/onepass/core/host_memory.cpp
  src/onepass/isp/controller_cpu.cpp
  src/onepass/isp/photometric_cpu.cpp
  src/onepass/isp/regularizer_cpu.cpp
  src/onepass/losses/copy_rows_cpu.cpp
  src/onepass/losses/cross_entropy_cpu.cpp
  src/onepass/losses/tokens_cpu.cpp
  src/onepass/multi_tensor/kernels_cpu.cpp
  src/onepass/multi_tensor/update_cpu.cpp)
target_include_directories(onepass_kernels PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>")
target_compile_features(onepass_kernels PUBLIC cxx_std_20)
target_compile_definitions(onepass_kernels INTERFACE ${TORCH_ABI_DEFINITION})
target_link_libraries(onepass_kernels PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,onepass_camera_kernels>")
onepass_add_simd_sources(onepass_kernels
  src/onepass/isp/cell_simd.cpp
  src/onepass/isp/photometric_simd.cpp
  src/onepass/losses/copy_rows_simd.cpp
  src/onepass/losses/cross_entropy_simd.cpp
  src/onepass/multi_tensor/chunk_simd.cpp
  src/onepass/multi_tensor/update_simd.cpp)

if(ONEPASS_WITH_CUDA)
  target_sources(onepass_kernels PRIVATE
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
  target_include_directories(onepass_kernels PRIVATE cuda)
  # Debian 12's CMake does not know nvcc's flag for C++20, and would silently leave it out.
  target_compile_options(onepass_kernels PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--expt-relaxed-constexpr>")
  target_compile_definitions(onepass_kernels INTERFACE ONEPASS_WITH_CUDA)
  target_link_libraries(onepass_kernels PRIVATE CUDA::cudart CUDA::cublasLt)
endif()

if(ONEPASS_TORCH)
  add_subdirectory(src/onepass/torch)
endif()
if(is_pip)
  add_subdirectory(bindings)
endif()
include(cmake/install.cmake)
if(ONEPASS_TESTS)
  add_subdirectory(tests)
endif()
