// The little that the formulas need from the compiler and the C library.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

// ELEMWISE_OUTLINE is for rare paths, which would otherwise be copied into every unrolled loop.
#if defined(__CUDACC__)
#define ELEMWISE_INLINE __host__ __device__ __forceinline__
#define ELEMWISE_OUTLINE __host__ __device__ __noinline__
#elif defined(__SANITIZE_ADDRESS__)
// Forced inlining multiplies the time that an instrumented build takes.
#define ELEMWISE_INLINE inline
#define ELEMWISE_OUTLINE
#else
#define ELEMWISE_INLINE inline __attribute__((always_inline))
#define ELEMWISE_OUTLINE __attribute__((noinline))
#endif
#define ELEMWISE_UNLIKELY(condition) __builtin_expect(static_cast<bool>(condition), false)
