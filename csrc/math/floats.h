// Floating-point building blocks, made of the primitives in lanes.h.
#pragma once

#include "math/lanes.h"

namespace elemwise::ELEMWISE_TARGET {

template <class V>
inline constexpr int kMantissaBits = kIsFloat32<V> ? 23 : 52;
template <class V>
inline constexpr int kExponentBias = kIsFloat32<V> ? 127 : 1023;
template <class V>
inline constexpr auto kSignBit = Lane<Unsigned<V>>(1) << (8 * sizeof(Lane<V>) - 1);

// A constant that depends on the precision.
template <class V>
ELEMWISE_INLINE V constant(float for_float32, double for_float64) {
  return kIsFloat32<V> ? splat<V>(for_float32) : splat<V>(for_float64);
}

template <class V>
ELEMWISE_INLINE Unsigned<V> to_bits(V x) {
  return bit_cast<Unsigned<V>>(x);
}

template <class V>
ELEMWISE_INLINE V infinity() {
  using Bits = Lane<Unsigned<V>>;
  return bit_cast<V>(splat<Unsigned<V>>(Bits(2 * kExponentBias<V> + 1) << kMantissaBits<V>));
}

template <class V>
ELEMWISE_INLINE V not_a_number() {
  return bit_cast<V>(splat<Unsigned<V>>(kSignBit<V> - 1) << (kMantissaBits<V> - 1));
}

template <class V>
ELEMWISE_INLINE V magnitude(V x) {
  return bit_cast<V>(to_bits(x) & ~kSignBit<V>);
}

// x, negated where `sign` has its sign bit set.
template <class V>
ELEMWISE_INLINE V flip_sign(V x, V sign) {
  return bit_cast<V>(to_bits(x) ^ (to_bits(sign) & kSignBit<V>));
}

// Adding this to a float rounds it to an integer, which the low bits of the sum then hold in two's
// complement. It works below 2^22 in float32 and 2^51 in float64.
template <class V>
ELEMWISE_INLINE V rounding_shift() {
  return constant<V>(0x1.8p23f, 0x1.8p52);
}

// The inverse: a small two's complement integer as a float.
template <class V>
ELEMWISE_INLINE V from_small_integer(Unsigned<V> integer) {
  return bit_cast<V>(integer + to_bits(rounding_shift<V>())) - rounding_shift<V>();
}

// Passes NaN on.
template <class V>
ELEMWISE_INLINE V limit(V x, V low, V high) {
  return lesser(high, greater(low, x));
}

template <class V, class T>
ELEMWISE_INLINE V polynomial(V, T c0) {
  return splat<V>(c0);
}

template <class V, class T, class... Higher>
ELEMWISE_INLINE V polynomial(V x, T c0, Higher... higher) {
  return fma(polynomial(x, higher...), x, splat<V>(c0));
}

}  // namespace elemwise::ELEMWISE_TARGET
