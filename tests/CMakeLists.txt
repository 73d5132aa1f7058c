find_package(GTest REQUIRED)
find_package(Threads REQUIRED)

# Links no torch, which proves that the kernels need none.
file(GLOB sources CONFIGURE_DEPENDS */*_test.cpp helpers/*.cpp)
file(GLOB torch_sources CONFIGURE_DEPENDS torch/*_test.cpp)
list(REMOVE_ITEM sources ${torch_sources})
add_executable(kernel_tests EXCLUDE_FROM_ALL ${sources})
target_include_directories(kernel_tests PRIVATE helpers)
set_source_files_properties(core/lanes_test.cpp PROPERTIES COMPILE_DEFINITIONS ONEPASS_ISA=kBaseline)
target_link_libraries(kernel_tests
  PRIVATE onepass_calibration onepass_kernels GTest::gtest_main Threads::Threads)

add_custom_target(onepass_cpp_tests
  COMMAND "${CMAKE_CTEST_COMMAND}" --output-on-failure --parallel 2
  DEPENDS kernel_tests
  USES_TERMINAL)

include(GoogleTest)
gtest_discover_tests(kernel_tests DISCOVERY_MODE PRE_TEST)

if(ONEPASS_TORCH)
  add_executable(libtorch_tests EXCLUDE_FROM_ALL ${torch_sources})
  target_link_libraries(libtorch_tests PRIVATE onepass_torch torch::cpu GTest::gtest_main)
  add_dependencies(onepass_cpp_tests libtorch_tests)
  gtest_discover_tests(libtorch_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endif()

add_test(NAME CudaArchitectures
  COMMAND "${CMAKE_COMMAND}" -P "${CMAKE_CURRENT_SOURCE_DIR}/building/cuda_architectures_test.cmake")
if(TARGET onepass_kernels_kAvx2)
  set(objects onepass_kernels_kAvx2 onepass_kernels_kAvx512
    onepass_camera_kernels_kAvx2 onepass_camera_kernels_kAvx512)
  list(TRANSFORM objects REPLACE "(.+)" "$<TARGET_OBJECTS:\\1>")
  add_test(NAME AvxCodeStaysApart
    COMMAND "${CMAKE_COMMAND}" "-DNM=${CMAKE_NM}" "-DOBJECTS=${objects}"
      -P "${CMAKE_CURRENT_SOURCE_DIR}/building/avx_symbols_test.cmake")
endif()
