# The operators, for Python and for libtorch programs.
find_package(OpenMP REQUIRED COMPONENTS CXX)  # at::parallel_for is inline, and serial without it
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(onepass_torch SHARED ${sources})

# Reading torch's headers takes longer than compiling most of these files, so each folder is
# compiled as one unit. An operator's file therefore keeps its names in a namespace of its own.
set_target_properties(onepass_torch PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME group)
  set_source_files_properties("${source}" PROPERTIES UNITY_GROUP "${group}")
endforeach()

# A small step is bound by the host, and most of its time here goes to torch's tiny inline functions.
# In units this large GCC would stop inlining them, and the loader would send the calls to copies
# scattered over torch's own libraries.
set_target_properties(onepass_torch PROPERTIES VISIBILITY_INLINES_HIDDEN ON)
target_compile_options(onepass_torch PRIVATE -fno-plt -fno-semantic-interposition
  $<$<CXX_COMPILER_ID:GNU>:--param=inline-unit-growth=150>)
target_link_options(onepass_torch PRIVATE LINKER:-Bsymbolic-functions)
# Once it has inlined the destructor of an empty std::optional<Tensor>, GCC may warn of its contents.
target_compile_options(onepass_torch PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)

target_include_directories(onepass_torch INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>")
target_compile_features(onepass_torch PUBLIC cxx_std_20)
target_compile_definitions(onepass_torch INTERFACE ${TORCH_ABI_DEFINITION})
# torch is private because its path here means nothing after an install; onepassConfig finds it anew.
target_link_libraries(onepass_torch PRIVATE onepass_kernels torch::cpu OpenMP::OpenMP_CXX)
if(ONEPASS_WITH_CUDA)
  target_link_libraries(onepass_torch PRIVATE torch::cuda CUDA::cudart)
endif()
