// An *iota* is an operand that holds 0, 1, 2 and so on, as float32, float64 or int64. It has
// strides and an address like any other, but no memory: each element's value follows from its
// address.
#pragma once

#include <stdint.h>

namespace elemwise {

// The address of the element 0.
inline constexpr int64_t kIotaOrigin = 64;

}  // namespace elemwise
