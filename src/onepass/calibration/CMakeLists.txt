# Calibration files, for the Python package and the photo tool. A build of the kernels alone has no
# use for them, and so needs no JSON library.
if(NOT (ONEPASS_TOOL OR SKBUILD OR ONEPASS_WHEEL_TORCH OR ONEPASS_TESTS))
  return()
endif()
include("${PROJECT_SOURCE_DIR}/cmake/json.cmake")

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(onepass_calibration STATIC ${sources})
target_include_directories(onepass_calibration PUBLIC "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(onepass_calibration PRIVATE onepass::json)
