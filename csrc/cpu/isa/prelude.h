// Comes first in each instruction set's source file. Inline functions that the sets share with the
// rest of the library must be parsed before the target changes, so that they stay baseline code.
#pragma once

#include <type_traits>
#include <utility>

#include "cpu/kernels.h"
#include "math/portability.h"

// A pragma spares per-file compiler flags, which torch's build helpers lack.
#define ELEMWISE_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define ELEMWISE_BEGIN_TARGET(features) \
  ELEMWISE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define ELEMWISE_END_TARGET ELEMWISE_PRAGMA(clang attribute pop)
#define ELEMWISE_INDEPENDENT ELEMWISE_PRAGMA(clang loop vectorize(assume_safety))
#else
#define ELEMWISE_BEGIN_TARGET(features) ELEMWISE_PRAGMA(GCC target(features))
#define ELEMWISE_END_TARGET
// No turn of the next loop reads what an earlier one wrote.
#define ELEMWISE_INDEPENDENT ELEMWISE_PRAGMA(GCC ivdep)
#endif

#define ELEMWISE_UNROLL ELEMWISE_PRAGMA(GCC unroll 16)
#define ELEMWISE_LAMBDA __attribute__((always_inline))
