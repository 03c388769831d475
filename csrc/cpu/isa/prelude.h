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
// The functions between ELEMWISE_BEGIN_TARGET and ELEMWISE_END_TARGET may use these features.
// ELEMWISE_INDEPENDENT says that no turn of the next loop reads what an earlier one wrote.
#ifdef __clang__
#define ELEMWISE_BEGIN_TARGET(features) \
  ELEMWISE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define ELEMWISE_END_TARGET ELEMWISE_PRAGMA(clang attribute pop)
#define ELEMWISE_INDEPENDENT  // its hint would also allow sums to be reordered
#else
#define ELEMWISE_BEGIN_TARGET(features) ELEMWISE_PRAGMA(GCC target(features))
#define ELEMWISE_END_TARGET  // templates need the features until they are instantiated
#define ELEMWISE_INDEPENDENT ELEMWISE_PRAGMA(GCC ivdep)
#endif
#ifdef __SANITIZE_ADDRESS__  // as with ELEMWISE_INLINE
#define ELEMWISE_LAMBDA
#else
#define ELEMWISE_LAMBDA __attribute__((always_inline))
#endif
