# Decides whether the CUDA kernels are built (ONEPASS_WITH_CUDA), and for which GPUs.
include("${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake")

find_program(ONEPASS_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)

set(ONEPASS_WITH_CUDA OFF)
if(NOT ONEPASS_CUDA)
  set(ONEPASS_CPU_ONLY_REASON "ONEPASS_CUDA is off")
elseif(NOT TORCH_CUDA_VERSION)
  set(ONEPASS_CPU_ONLY_REASON "torch ${TORCH_VERSION} has no CUDA")
elseif(NOT ONEPASS_NVCC AND NOT CMAKE_CUDA_COMPILER)
  set(ONEPASS_CPU_ONLY_REASON "nvcc was not found")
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
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)  # the copy that torch has loaded
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)

string(REGEX MATCH "^[0-9]+" torch_cuda_major "${TORCH_CUDA_VERSION}")
if(NOT CUDAToolkit_VERSION_MAJOR EQUAL torch_cuda_major)
  message(FATAL_ERROR "nvcc is version ${CUDAToolkit_VERSION}, but torch uses CUDA "
    "${TORCH_CUDA_VERSION}. Point CUDA_HOME at a CUDA ${torch_cuda_major} toolkit, install a torch "
    "for CUDA ${CUDAToolkit_VERSION_MAJOR}, or set ONEPASS_CUDA=OFF to build for the CPU alone.")
endif()
message(NOTICE "onepass: building the CUDA kernels for ${CMAKE_CUDA_ARCHITECTURES}")
