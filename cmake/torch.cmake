# Finds torch by asking Python. find_package(Torch) would rewrite the CUDA flags and architectures.

function(onepass_ask_python result)
  execute_process(COMMAND "${Python_EXECUTABLE}" ${ARGN}
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

onepass_ask_python(torch_facts "${CMAKE_CURRENT_LIST_DIR}/describe_torch.py")
if(torch_facts STREQUAL "null")
  message(FATAL_ERROR "${Python_EXECUTABLE} has no torch. Install one there, or name a Python that "
    "has it with -DPython_EXECUTABLE=path.")
endif()
string(JSON TORCH_ROOT GET "${torch_facts}" root)
string(JSON TORCH_VERSION GET "${torch_facts}" version)
string(JSON TORCH_CUDA_VERSION GET "${torch_facts}" cuda)
string(JSON TORCH_CXX11_ABI GET "${torch_facts}" cxx11_abi)
string(JSON TORCH_VISIBLE_GPUS GET "${torch_facts}" gpus)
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
