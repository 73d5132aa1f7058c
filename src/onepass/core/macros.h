// Markers for code that nvcc and the host compiler both read.
#pragma once

// Forced inlining also keeps the AVX builds from emitting a shared copy of a function that the
// linker could then hand to the baseline build.
#ifdef __CUDACC__
#define ONEPASS_INLINE __host__ __device__ __forceinline__
#else
#define ONEPASS_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define ONEPASS_UNROLL _Pragma("unroll")
#define ONEPASS_NO_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define ONEPASS_UNROLL
#define ONEPASS_NO_UNROLL
#else
#define ONEPASS_UNROLL _Pragma("GCC unroll 16")
#define ONEPASS_NO_UNROLL
#endif
