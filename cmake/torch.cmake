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
include("${CMAKE_CURRENT_LIST_DIR}/torch_targets.cmake")
