# The toolchain file for wheels, whose libraries must load on any Linux with glibc 2.28.
# scripts/wheels installs the two folders that it names.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ONEPASS_WHEEL_FOLDER)
set(CMAKE_CXX_COMPILER "${ONEPASS_WHEEL_FOLDER}/compiler/bin/x86_64-conda-linux-gnu-g++")
set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")

# -lstdc++ finds this linker script. It takes what it can from a shared library as old as that
# glibc, and only the rest from the compiler's archive. A whole private copy would clash with the
# one that torch has loaded.
set(runtime "${CMAKE_BINARY_DIR}/runtime")
file(CONFIGURE OUTPUT "${runtime}/libstdc++.so"
  CONTENT "INPUT(\"${ONEPASS_WHEEL_FOLDER}/old-runtime/lib/libstdc++.so.6\" -l:libstdc++.a)\n")
foreach(kind SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "\"-L${runtime}\" -Wl,--exclude-libs,libstdc++.a")
endforeach()
