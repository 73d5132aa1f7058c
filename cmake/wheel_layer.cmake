# Builds a wheel's layer for one series of torch: the operators, and a module for each Python.
#   ONEPASS_WHEEL_TORCH    the folder of that torch
#   ONEPASS_WHEEL_PYTHONS  versions such as 3.12, whose headers scripts/wheels has installed
include("${ONEPASS_WHEEL_FOLDER}/kernels/kernels.cmake")

# This torch has none of its dependencies and cannot be imported, so its facts are read from a file.
set(TORCH_ROOT "${ONEPASS_WHEEL_TORCH}")
file(READ "${TORCH_ROOT}/version.py" facts)
string(REGEX MATCH "__version__ = '([^']+)'" _ "${facts}")
set(TORCH_VERSION "${CMAKE_MATCH_1}")
string(REGEX MATCH "\ncuda[^=]*= '([^']+)'" _ "${facts}")
set(TORCH_CUDA_VERSION "${CMAKE_MATCH_1}")
set(TORCH_CXX11_ABI 1)  # as in every release from 2.7 on
string(REGEX MATCH "^[0-9]+" cuda_major "${NVCC_VERSION}")
if(NOT TORCH_CUDA_VERSION MATCHES "^${cuda_major}\\.")
  message(FATAL_ERROR "The wheel's kernels use CUDA ${NVCC_VERSION}, but torch ${TORCH_VERSION} "
    "uses CUDA '${TORCH_CUDA_VERSION}'.")
endif()
include(cmake/torch_targets.cmake)
configure_file(cmake/_build_info.py.in layer/_build_info.py @ONLY)

add_compile_definitions(${TORCH_ABI_DEFINITION})
add_compile_options(-Wall -Wextra)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/layer")
set(CMAKE_SKIP_RPATH ON)  # scripts/wheels writes the search paths as it packs
add_subdirectory(src/onepass/torch)
add_subdirectory(src/onepass/calibration)

onepass_wheel_folder(pybind11_headers pybind11 include)
file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
list(FILTER binding_sources EXCLUDE REGEX "/calibration\\.cpp$")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

foreach(python IN LISTS ONEPASS_WHEEL_PYTHONS)
  string(REPLACE "." "" tag "${python}")
  # Apart, because it needs no torch: ccache then compiles it once for all the series.
  add_library(calibration_${tag} OBJECT bindings/calibration.cpp)
  target_include_directories(calibration_${tag} SYSTEM PUBLIC
    "${pybind11_headers}" "${ONEPASS_WHEEL_FOLDER}/python-${python}/include/python${python}")
  target_link_libraries(calibration_${tag} PUBLIC onepass_calibration)

  add_library(module_${tag} MODULE ${binding_sources})
  target_link_libraries(module_${tag}
    PRIVATE calibration_${tag} onepass_torch onepass_kernels torch::cpu torch::python)
  set_target_properties(module_${tag} PROPERTIES
    PREFIX "" OUTPUT_NAME _C SUFFIX ".cpython-${tag}-x86_64-linux-gnu.so")
endforeach()
