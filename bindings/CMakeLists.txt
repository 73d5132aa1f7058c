find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
onepass_ask_python(pybind11_DIR -m pybind11 --cmakedir)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
pybind11_add_module(_C NO_EXTRAS ${sources})
target_link_libraries(_C
  PRIVATE onepass_torch onepass_calibration onepass_kernels torch::cpu torch::python)
# torch's own libraries need no path: `import torch` has loaded them.
set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")

configure_file("${PROJECT_SOURCE_DIR}/cmake/_build_info.py.in" _build_info.py @ONLY)
install(TARGETS _C LIBRARY DESTINATION .)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_build_info.py" DESTINATION .)
