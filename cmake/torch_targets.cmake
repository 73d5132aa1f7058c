# The headers and libraries of the torch in TORCH_ROOT.
set(TORCH_ABI_DEFINITION _GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})

add_library(torch::cpu INTERFACE IMPORTED)
target_include_directories(torch::cpu INTERFACE
  "${TORCH_ROOT}/include" "${TORCH_ROOT}/include/torch/csrc/api/include")
target_link_libraries(torch::cpu INTERFACE
  "${TORCH_ROOT}/lib/libtorch_cpu.so" "${TORCH_ROOT}/lib/libc10.so")

add_library(torch::cuda INTERFACE IMPORTED)
target_link_libraries(torch::cuda INTERFACE "${TORCH_ROOT}/lib/libc10_cuda.so")

add_library(torch::python INTERFACE IMPORTED)
target_link_libraries(torch::python INTERFACE "${TORCH_ROOT}/lib/libtorch_python.so")
