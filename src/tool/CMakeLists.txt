# Debian ships OpenCV's own CMake files only with all of its modules, and their many dependencies.
find_path(OPENCV_INCLUDE_DIR opencv2/core.hpp PATH_SUFFIXES opencv4 REQUIRED)
foreach(module core imgproc)
  find_library(OPENCV_${module}_LIBRARY opencv_${module} REQUIRED)
  add_library(opencv_${module} UNKNOWN IMPORTED)
  set_target_properties(opencv_${module} PROPERTIES
    IMPORTED_LOCATION "${OPENCV_${module}_LIBRARY}"
    INTERFACE_INCLUDE_DIRECTORIES "${OPENCV_INCLUDE_DIR}")
endforeach()
find_package(CLI11 2 REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)
find_package(Threads REQUIRED)

add_subdirectory(files)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.cpp)
list(FILTER sources EXCLUDE REGEX "^(files|video)/")
add_executable(onepass-isp ${sources})
target_compile_definitions(onepass-isp PRIVATE ONEPASS_VERSION="${PROJECT_VERSION}")
target_link_libraries(onepass-isp PRIVATE
  onepass_camera_kernels onepass_fit onepass_photo_files opencv_imgproc
  CLI11::CLI11 nlohmann_json::nlohmann_json Threads::Threads)
set_target_properties(onepass-isp PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
install(TARGETS onepass-isp RUNTIME)
add_subdirectory(video)
include(page/page.cmake)
include(debian/package.cmake)
