# aarch64 always has a fused multiply-add, which GCC would use in every file. Outside *_simd.cpp,
# a product is rounded before it is added, as it is on x86-64.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>")
endif()

# Adds sources to a target. A *_simd.cpp is compiled once for each instruction set in core/cpu_isa.h.
# There is no -ffast-math: it would drop NaNs, and turn on flush-to-zero for the whole process.
function(onepass_add_kernel_sources target)
  set(plain_sources ${ARGN})
  set(simd_sources ${ARGN})
  list(FILTER plain_sources EXCLUDE REGEX "_simd\\.cpp$")
  list(FILTER simd_sources INCLUDE REGEX "_simd\\.cpp$")
  target_sources(${target} PRIVATE ${plain_sources})

  set(instruction_sets kBaseline)  # on aarch64 this is NEON, which needs no flag
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND instruction_sets kAvx2 kAvx512)
  endif()
  set(kBaseline_flags "")
  # The width applies only to loops that the compiler vectorises itself. Those reorder channels, and
  # AVX2 is slow at moving values between the halves of a register.
  set(kAvx2_flags -mavx2 -mfma -mf16c -mprefer-vector-width=128)
  set(kAvx512_flags -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl
    -Wno-uninitialized -Wno-maybe-uninitialized)  # GCC 12 warns about its own AVX-512 header

  foreach(isa IN LISTS instruction_sets)
    set(objects ${target}_${isa})
    add_library(${objects} OBJECT ${simd_sources})
    target_include_directories(${objects} PRIVATE src)
    target_compile_definitions(${objects} PRIVATE ONEPASS_ISA=${isa})
    # Optimised even in a debug build, so that no library function is left as a shared AVX copy.
    target_compile_options(${objects} PRIVATE -O3 -ffp-contract=fast -fno-math-errno ${${isa}_flags}
      # GCC would otherwise undo the interleaving in core/lanes.h.
      $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${objects}>)
  endforeach()
endfunction()
