// Arithmetic that wraps for integers, and ordering that is total over signed zeros.
#pragma once

#include "math/floats.h"

namespace elemwise::ELEMWISE_TARGET {

// x in a type whose overflow is defined. A narrow number would otherwise promote to signed int.
template <class V>
ELEMWISE_INLINE auto wrapping(V x) {
  if constexpr (kIsFloat<V>) {
    return x;
  } else if constexpr (sizeof(V) < sizeof(uint32_t)) {
    return static_cast<uint32_t>(x);
  } else {
    return to_bits(x);
  }
}

template <class V>
ELEMWISE_INLINE V add(V x, V y) {
  return V(wrapping(x) + wrapping(y));
}

template <class V>
ELEMWISE_INLINE V sub(V x, V y) {
  return V(wrapping(x) - wrapping(y));
}

template <class V>
ELEMWISE_INLINE V mul(V x, V y) {
  return V(wrapping(x) * wrapping(y));
}

template <class V>
ELEMWISE_INLINE V neg(V x) {
  return V(-wrapping(x));
}

template <class V>
ELEMWISE_INLINE V mul_add(V x, V y, V z) {
  if constexpr (kIsFloat<V>) {
    return fma(x, y, z);
  } else {
    return add(mul(x, y), z);
  }
}

template <class V>
ELEMWISE_INLINE V abs(V x) {
  if constexpr (kIsFloat<V>) {
    return magnitude(x);
  } else {
    return greater(x, kIsSigned<V> ? neg(x) : x);
  }
}

// The two orders of `lesser` differ only for a NaN and for zeros of opposite sign, and the union
// of their bits is then NaN and -0.
template <class V>
ELEMWISE_INLINE V minimum(V x, V y) {
  if constexpr (kIsFloat<V>) {
    return bit_cast<V>(to_bits(lesser(x, y)) | to_bits(lesser(y, x)));
  } else {
    return lesser(x, y);
  }
}

// Likewise, except that the sign bit is the intersection.
template <class V>
ELEMWISE_INLINE V maximum(V x, V y) {
  if constexpr (kIsFloat<V>) {
    const auto one = to_bits(greater(x, y)), other = to_bits(greater(y, x));
    return bit_cast<V>((one | other) ^ ((one ^ other) & kSignBit<V>));
  } else {
    return greater(x, y);
  }
}

template <class V>
ELEMWISE_INLINE V relu(V x) {
  return x <= 0 ? V{} : x;
}

}  // namespace elemwise::ELEMWISE_TARGET
