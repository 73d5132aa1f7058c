# The CUDA toolkit that NVIDIA publishes as Python packages, from CUDA 13 on.

# Its nvcc, or nothing. Other packages depend on parts of it, so an nvcc alone does not count.
function(onepass_find_pip_nvcc result)
  set(found "")
  if(Python_EXECUTABLE)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c [[
from importlib.metadata import distributions
for package in distributions(name="nvidia-cuda-nvcc"):
    print(*(file.locate() for file in package.files if file.name == "nvcc"), end="")
    break
]]
      OUTPUT_VARIABLE found COMMAND_ERROR_IS_FATAL ANY)
  endif()
  foreach(part include/cccl include/crt include/cublasLt.h include/cuda_runtime.h nvvm/bin)
    cmake_path(SET path NORMALIZE "${found}/../../${part}")
    if(NOT EXISTS "${path}")
      set(found "")
    endif()
  endforeach()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

# Those packages hold no links such as libcudart.so, and keep their libraries where nvcc does not
# look. So this makes a folder of links, and names it in `result`. Other toolkits need none.
function(onepass_link_pip_libraries result nvcc)
  cmake_path(SET folder NORMALIZE "${nvcc}/../../lib")
  file(GLOB runtime "${folder}/libcudart.so.*")
  if(NOT runtime OR EXISTS "${folder}/libcudart.so")
    set(${result} "" PARENT_SCOPE)
    return()
  endif()
  set(links "${CMAKE_BINARY_DIR}/cuda_libraries")
  file(MAKE_DIRECTORY "${links}")
  file(GLOB names RELATIVE "${folder}" "${folder}/libcuda*" "${folder}/libcublas*")
  foreach(name IN LISTS names)
    string(REGEX REPLACE "\\.[0-9]+$" "" bare_name "${name}")
    file(CREATE_LINK "${folder}/${name}" "${links}/${name}" SYMBOLIC)
    file(CREATE_LINK "${folder}/${name}" "${links}/${bare_name}" SYMBOLIC)
  endforeach()
  set(${result} "${links}" PARENT_SCOPE)
endfunction()
