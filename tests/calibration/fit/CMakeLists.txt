find_package(GTest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(fit_tests EXCLUDE_FROM_ALL ${sources}
  ${PROJECT_SOURCE_DIR}/src/tool/tracks/descriptors.cpp)
target_link_libraries(fit_tests PRIVATE onepass_camera_kernels onepass_fit GTest::gtest_main)

add_custom_target(onepass_fit_tests COMMAND fit_tests USES_TERMINAL)
