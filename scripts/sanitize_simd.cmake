# For sanitize_cpu.sh, as CMAKE_PROJECT_INCLUDE. With the sanitizers' checks in them, the
# *_simd.cpp files would take most of the build's time.
#
# The tool runs only the best instruction set that the processor has, so the others need no checks.
function(lighten_simd_builds)
  file(STRINGS /proc/cpuinfo features REGEX "^flags" LIMIT_COUNT 1)
  set(best kBaseline)
  if(features MATCHES "avx512vl")
    set(best kAvx512)
  elseif(features MATCHES "avx2")
    set(best kAvx2)
  endif()
  foreach(isa kBaseline kAvx2 kAvx512)
    set(objects onepass_camera_kernels_${isa})
    if(TARGET ${objects})
      target_compile_options(${objects} PRIVATE -O1
        $<$<NOT:$<STREQUAL:${isa},${best}>>:-fno-sanitize=all>)
    endif()
  endforeach()
endfunction()
cmake_language(DEFER CALL lighten_simd_builds)
