// The little that the formulas need from the compiler and the C library.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define ELEMWISE_INLINE inline __attribute__((always_inline))
// For rare paths, which would otherwise be copied into every unrolled loop.
#define ELEMWISE_OUTLINE __attribute__((noinline))
#define ELEMWISE_UNLIKELY(condition) __builtin_expect(static_cast<bool>(condition), false)
