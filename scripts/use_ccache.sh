# Source this before the first build in a checkout, and checkouts share what they compile.
# It needs ccache.

CCACHE_BASEDIR=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
export CCACHE_BASEDIR CCACHE_NOHASHDIR=1
# The first two allow precompiled headers, and the others files that CMake has just written.
export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
export CMAKE_CXX_COMPILER_LAUNCHER=ccache
# nvcc preprocesses for one architecture alone, so its output would hide a change in the code for
# another. In this mode ccache compares only the files themselves.
export CMAKE_CUDA_COMPILER_LAUNCHER="env;CCACHE_DEPEND=1;ccache"
