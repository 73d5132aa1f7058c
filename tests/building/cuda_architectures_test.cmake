cmake_minimum_required(VERSION 3.26)
include("${CMAKE_CURRENT_LIST_DIR}/../../cmake/cuda_architectures.cmake")

function(expect given expected)
  onepass_cuda_architectures(actual "${given}")
  if(NOT actual STREQUAL expected)
    message(SEND_ERROR "'${given}' gave '${actual}', expected '${expected}'")
  endif()
endfunction()

expect("9.0" "90-real")
expect("7.0 7.5  8.6+PTX" "75-real;86")
expect("8.0;9.0a;12.0+PTX" "80-real;90a-real;120")
expect("Ampere;Hopper" "80-real;86;90")
