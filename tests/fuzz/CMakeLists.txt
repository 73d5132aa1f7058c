# A project of its own, since libFuzzer needs clang. scripts/fuzz.sh builds and runs it.
cmake_minimum_required(VERSION 3.25)
project(onepass_fuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

include(../../cmake/json.cmake)
find_path(OPENCV_INCLUDE_DIR opencv2/core.hpp PATH_SUFFIXES opencv4 REQUIRED)

add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_compile_options(-O1 -g1 -Wall -Wextra -fno-omit-frame-pointer
  -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=fuzzer,address,undefined)

cmake_path(SET src NORMALIZE "${PROJECT_SOURCE_DIR}/../../src")
add_library(readers STATIC
  ${src}/onepass/calibration/calibration.cpp
  ${src}/onepass/calibration/field.cpp
  ${src}/onepass/calibration/file_format.cpp
  ${src}/onepass/calibration/json.cpp
  ${src}/onepass/calibration/ppisp_format.cpp
  ${src}/tool/calibration_file.cpp
  ${src}/tool/names.cpp
  ${src}/tool/tracks/colmap_model.cpp)
target_include_directories(readers PUBLIC ${src})
target_include_directories(readers SYSTEM PUBLIC ${OPENCV_INCLUDE_DIR})
target_link_libraries(readers PRIVATE onepass::json)

foreach(format calibration colmap_binary colmap_text ppisp)
  add_executable(${format}_fuzzer ${format}_fuzzer.cpp)
  target_link_libraries(${format}_fuzzer PRIVATE readers)
endforeach()
