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
set(ONEPASS_CAMERA_KERNELS "" CACHE FILEPATH
  "The camera_kernels.cmake of a finished build of the package, whose kernels the tool then links")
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
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)  # so that a compiler cache serves other checkouts too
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
file(GLOB camera_sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}"
  src/onepass/core/cpu_isa.cpp src/onepass/isp/apply_*.cpp src/onepass/isp/recast*.cpp)
if(ONEPASS_CAMERA_KERNELS)
  include("${ONEPASS_CAMERA_KERNELS}")
else()
  add_library(onepass_camera_kernels STATIC)
  target_include_directories(onepass_camera_kernels PUBLIC src)
  onepass_add_kernel_sources(onepass_camera_kernels ${camera_sources})
  # The tool links the system's libraries, so it cannot use a build for torch's older ABI.
  if(TORCH_CXX11_ABI)
    export(TARGETS onepass_camera_kernels FILE camera_kernels.cmake)
  endif()
endif()
# Packing the results of table look-ups into registers is slower than storing them one by one.
set_source_files_properties(src/onepass/isp/recast_simd.cpp PROPERTIES
  COMPILE_OPTIONS -fno-tree-vectorize)

add_subdirectory(src/onepass/calibration)

if(ONEPASS_TOOL)
  add_subdirectory(src/onepass/calibration/fit)
  add_subdirectory(src/tool)
  if(ONEPASS_TESTS)
    add_subdirectory(tests/calibration/fit)
    add_executable(copy_photos EXCLUDE_FROM_ALL benchmarks/photo_tool/copy_photos.cpp)
    target_link_libraries(copy_photos PRIVATE onepass_photo_files)
  endif()
endif()
if(NOT ONEPASS_KERNELS)
  return()
endif()

# All the kernels, free of torch.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" src/onepass/*/*.cpp)
list(FILTER sources EXCLUDE REGEX "^src/onepass/(calibration|torch)/")
list(REMOVE_ITEM sources ${camera_sources})
add_library(onepass_kernels SHARED)
onepass_add_kernel_sources(onepass_kernels ${sources})
target_include_directories(onepass_kernels PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>")
target_compile_features(onepass_kernels PUBLIC cxx_std_20)
target_compile_definitions(onepass_kernels INTERFACE ${TORCH_ABI_DEFINITION})
target_link_libraries(onepass_kernels PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,onepass_camera_kernels>")

if(ONEPASS_WITH_CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS cuda/*.cu)
  target_sources(onepass_kernels PRIVATE ${cuda_sources})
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
