# Decides whether the CUDA kernels are built (ONEPASS_WITH_CUDA), and for which GPUs.
include("${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/pip_toolkit.cmake")

function(onepass_nvcc_version version major nvcc)
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner)
  if(NOT banner MATCHES "release (([0-9]+)\\.[0-9]+)")
    message(FATAL_ERROR "${nvcc} does not print its version. Point CUDA_HOME at a toolkit that "
      "works, or set ONEPASS_CUDA=OFF to build for the CPU alone.")
  endif()
  set(${version} "${CMAKE_MATCH_1}" PARENT_SCOPE)
  set(${major} "${CMAKE_MATCH_2}" PARENT_SCOPE)
endfunction()

string(REGEX MATCH "^[0-9]+" torch_cuda_major "${TORCH_CUDA_VERSION}")
string(STRIP "CUDA ${torch_cuda_major}" wanted_toolkit)

# The system's nvcc comes first, unless only pip's fits torch.
find_program(ONEPASS_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
onepass_find_pip_nvcc(pip_nvcc)
if(ONEPASS_CUDA AND pip_nvcc AND NOT CMAKE_CUDA_COMPILER)
  set(system_major "")
  if(ONEPASS_NVCC)
    onepass_nvcc_version(_ system_major "${ONEPASS_NVCC}")
  endif()
  onepass_nvcc_version(_ pip_major "${pip_nvcc}")
  if(pip_major STREQUAL torch_cuda_major AND NOT system_major STREQUAL torch_cuda_major)
    message(NOTICE "onepass: using ${pip_nvcc}, because no ${wanted_toolkit} toolkit was found")
    set(ONEPASS_NVCC "${pip_nvcc}")
  endif()
endif()

set(ONEPASS_WITH_CUDA OFF)
if(NOT ONEPASS_CUDA)
  set(ONEPASS_CPU_ONLY_REASON "ONEPASS_CUDA is off")
elseif(ONEPASS_TORCH AND NOT TORCH_CUDA_VERSION)
  set(ONEPASS_CPU_ONLY_REASON "torch ${TORCH_VERSION} has no CUDA")
elseif(NOT ONEPASS_NVCC AND NOT CMAKE_CUDA_COMPILER)
  string(CONCAT ONEPASS_CPU_ONLY_REASON "nvcc was not found. Install a ${wanted_toolkit} toolkit, "
    "and put its nvcc on PATH or its folder in CUDA_HOME")
  if(torch_cuda_major GREATER_EQUAL 13)
    string(APPEND ONEPASS_CPU_ONLY_REASON ", or get it with `pip install "
      "'cuda-toolkit[nvcc,nvvm,crt,cccl]==${TORCH_CUDA_VERSION}.*'`")
  endif()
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
onepass_nvcc_version(NVCC_VERSION nvcc_major "${CMAKE_CUDA_COMPILER}")
if(NVCC_VERSION VERSION_LESS 12.1 OR (ONEPASS_TORCH AND torch_cuda_major LESS 12))
  message(FATAL_ERROR "The kernels need CUDA 12.1 or newer, in nvcc and in torch; "
    "${CMAKE_CUDA_COMPILER} is version ${NVCC_VERSION}. Point CUDA_HOME at such a toolkit and install "
    "a torch for it, or set ONEPASS_CUDA=OFF to build for the CPU alone.")
elseif(ONEPASS_TORCH AND NOT nvcc_major EQUAL torch_cuda_major)
  message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} is version ${NVCC_VERSION}, but torch uses CUDA "
    "${TORCH_CUDA_VERSION}. Point CUDA_HOME at a ${wanted_toolkit} toolkit, install a torch "
    "for CUDA ${nvcc_major}, or set ONEPASS_CUDA=OFF to build for the CPU alone.")
endif()

onepass_link_pip_libraries(pip_libraries "${CMAKE_CUDA_COMPILER}")
if(pip_libraries)
  set(ENV{LIBRARY_PATH} "${pip_libraries}:$ENV{LIBRARY_PATH}")  # for CMake's trials of the compiler
  list(PREPEND CMAKE_LIBRARY_PATH "${pip_libraries}")
  link_directories("${pip_libraries}")
endif()

set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)  # the copy that torch has loaded
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

# Where the installed libraries look for CUDA's, in a program that has not loaded torch's copies.
# pip deletes the packages that it fetches for a build, but torch depends on the same libraries.
if(NOT pip_libraries)
  set(ONEPASS_CUDA_SEARCH_PATH "${CUDAToolkit_LIBRARY_DIR}")
elseif(SKBUILD)
  set(ONEPASS_CUDA_SEARCH_PATH "$ORIGIN/../../nvidia/cu${nvcc_major}/lib")
else()
  cmake_path(SET ONEPASS_CUDA_SEARCH_PATH NORMALIZE "${CMAKE_CUDA_COMPILER}/../../lib")
endif()
message(NOTICE "onepass: building the CUDA kernels for ${CMAKE_CUDA_ARCHITECTURES}")
