# Decides whether the CUDA kernels are built (ONEPASS_WITH_CUDA), and for which GPUs.
include("${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake")

find_program(ONEPASS_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)

string(REGEX MATCH "^[0-9]+" torch_cuda_major "${TORCH_CUDA_VERSION}")
string(STRIP "CUDA ${torch_cuda_major}" wanted_toolkit)

set(ONEPASS_WITH_CUDA OFF)
if(NOT ONEPASS_CUDA)
  set(ONEPASS_CPU_ONLY_REASON "ONEPASS_CUDA is off")
elseif(ONEPASS_TORCH AND NOT TORCH_CUDA_VERSION)
  set(ONEPASS_CPU_ONLY_REASON "torch ${TORCH_VERSION} has no CUDA")
elseif(NOT ONEPASS_NVCC AND NOT CMAKE_CUDA_COMPILER)
  string(CONCAT ONEPASS_CPU_ONLY_REASON "nvcc was not found. Install a ${wanted_toolkit} toolkit, "
    "and put its nvcc on PATH or its folder in CUDA_HOME")
else()
  set(ONEPASS_WITH_CUDA ON)
endif()

if(NOT ONEPASS_WITH_CUDA)
  if(ONEPASS_CUDA AND NOT ONEPASS_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "ONEPASS_CUDA is on, but ${ONEPASS_CPU_ONLY_REASON}")
  endif()
  message(NOTICE "onepass: building for the CPU alone, because ${ONEPASS_CPU_ONLY_REASON}")
  return()
endif()

if(NOT "$ENV{TORCH_CUDA_ARCH_LIST}" STREQUAL "")
  onepass_cuda_architectures(CMAKE_CUDA_ARCHITECTURES "$ENV{TORCH_CUDA_ARCH_LIST}")
elseif(TORCH_VISIBLE_GPUS)
  onepass_cuda_architectures(CMAKE_CUDA_ARCHITECTURES "${TORCH_VISIBLE_GPUS}+PTX")
else()
  onepass_cuda_architectures(CMAKE_CUDA_ARCHITECTURES "7.5 8.0 9.0+PTX")
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "${ONEPASS_NVCC}")
endif()

# Before CMake tries the compiler, which an old toolkit fails in ways that hide the cause.
execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version
  OUTPUT_VARIABLE nvcc_banner COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCH "release (([0-9]+)\\.[0-9]+)" _ "${nvcc_banner}")
set(NVCC_VERSION "${CMAKE_MATCH_1}")
set(nvcc_major "${CMAKE_MATCH_2}")
if(NVCC_VERSION VERSION_LESS 12.1 OR (ONEPASS_TORCH AND torch_cuda_major LESS 12))
  message(FATAL_ERROR "The kernels need CUDA 12.1 or newer, in nvcc and in torch; "
    "${CMAKE_CUDA_COMPILER} is version ${NVCC_VERSION}. Point CUDA_HOME at such a toolkit and install "
    "a torch for it, or set ONEPASS_CUDA=OFF to build for the CPU alone.")
elseif(ONEPASS_TORCH AND NOT nvcc_major EQUAL torch_cuda_major)
  message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} is version ${NVCC_VERSION}, but torch uses CUDA "
    "${TORCH_CUDA_VERSION}. Point CUDA_HOME at a ${wanted_toolkit} toolkit, install a torch "
    "for CUDA ${nvcc_major}, or set ONEPASS_CUDA=OFF to build for the CPU alone.")
endif()

set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)  # the copy that torch has loaded
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
message(NOTICE "onepass: building the CUDA kernels for ${CMAKE_CUDA_ARCHITECTURES}")
