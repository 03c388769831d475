// Arithmetic that wraps for integers, shifts, and ordering that is total over signed zeros.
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

// For a count below the width.
template <bool kLeft, class V, class Count>
ELEMWISE_INLINE V shifted_within(V x, Count count) {
  if constexpr (kLeft) {
    return V(wrapping(x) << count);
  } else {
    return V(x >> count);
  }
}

// A count that is negative, or no less than the width, shifts every bit out.
template <bool kLeft, class V>
ELEMWISE_INLINE V shifted(V x, V y) {
  constexpr int kWidth = 8 * sizeof(Lane<V>);
  const V emptied = !kLeft && kIsSigned<V> ? V(x >> (kWidth - 1)) : V{};
  if constexpr (kLanes<V> == 1 || kWidth >= 32) {
    x = shifted_within<kLeft>(x, y & (kWidth - 1));
  } else {  // vector units shift narrow lanes only by one count for all
    x = select((y & 1) == 0, x, shifted_within<kLeft>(x, 1));
    x = select((y & 2) == 0, x, shifted_within<kLeft>(x, 2));
    x = select((y & 4) == 0, x, shifted_within<kLeft>(x, 4));
    if constexpr (kWidth == 16) x = select((y & 8) == 0, x, shifted_within<kLeft>(x, 8));
  }
  return select((y & Lane<V>(-kWidth)) == 0, x, emptied);
}

template <class V>
ELEMWISE_INLINE V relu(V x) {
  return select(x <= 0, V{}, x);
}

}  // namespace elemwise::ELEMWISE_TARGET
