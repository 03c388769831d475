// Comes first in each instruction set's source file. Inline functions that the sets share with the
// rest of the library must be parsed before the target changes, so that they stay baseline code.
#pragma once

#include <algorithm>
#include <limits>
#include <type_traits>
#include <utility>

#include "cpu/kernels.h"
#include "math/portability.h"

#define ELEMWISE_PRAGMA(text) _Pragma(#text)
#define ELEMWISE_UNROLL ELEMWISE_PRAGMA(GCC unroll 16)
// No turn of the next loop reads what an earlier one wrote.
#define ELEMWISE_INDEPENDENT ELEMWISE_PRAGMA(GCC ivdep)
#ifdef __SANITIZE_ADDRESS__  // as with ELEMWISE_INLINE
#define ELEMWISE_LAMBDA
#else
#define ELEMWISE_LAMBDA __attribute__((always_inline))
#endif
