// The float steps of quantizing.
#pragma once

#include "math/floats.h"

namespace elemwise::ELEMWISE_TARGET {

// Adding the float just below 1/2 leaves the values just below a tie alone; 1/2 would not.
template <class V>
ELEMWISE_INLINE V round_away(V x) {
  return flip_sign(floor(magnitude(x) + constant<V>(0x1.fffffep-2f, 0x1.fffffffffffffp-2)), x);
}

template <class V>
ELEMWISE_INLINE V nan_to_zero(V x) {
  return select(x == x, x, V{});
}

}  // namespace elemwise::ELEMWISE_TARGET
