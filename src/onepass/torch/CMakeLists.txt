# The operators, for Python and for libtorch programs.
find_package(OpenMP REQUIRED COMPONENTS CXX)  # at::parallel_for is inline, and serial without it
add_library(onepass_torch SHARED
  build.cpp
  checks.cpp
  isp/apply.cpp
  isp/arguments.cpp
  isp/camera_loss.cpp
  isp/controller.cpp
  isp/photometric.cpp
  isp/regularizer.cpp
  losses/collectives.cpp
  losses/cross_entropy.cpp
  losses/head_arguments.cpp
  losses/head_passes.cpp
  losses/head_plan.cpp
  losses/head_products.cpp
  losses/head_rows.cpp
  losses/linear_cross_entropy.cpp
  losses/rank_comparison.cpp
  losses/settings.cpp
  losses/shards.cpp
  multi_tensor/adam.cpp
  multi_tensor/l2_norm.cpp
  multi_tensor/scale.cpp
  multi_tensor/tensor_list.cpp
  multi_tensor/total_norm.cpp
  ownership.cpp)
target_include_directories(onepass_torch INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>")
target_compile_features(onepass_torch PUBLIC cxx_std_20)
target_compile_definitions(onepass_torch INTERFACE ${TORCH_ABI_DEFINITION})
target_precompile_headers(onepass_torch PRIVATE registration.h)
# torch is private because its path here means nothing after an install; onepassConfig finds it anew.
target_link_libraries(onepass_torch PRIVATE onepass_kernels torch::cpu OpenMP::OpenMP_CXX)
if(ONEPASS_WITH_CUDA)
  target_link_libraries(onepass_torch PRIVATE torch::cuda CUDA::cudart)
endif()
