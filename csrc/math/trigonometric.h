// sin, cos, tan and their inverses.
#pragma once

#include "math/polynomials.h"

namespace elemwise::ELEMWISE_TARGET {

inline constexpr double kPi = 3.141592653589793;

// a - n pi. Three parts of pi keep it accurate next to every multiple below reduction_limit().
template <class V>
ELEMWISE_INLINE V reduced_angle(V a, V n) {
  V r = fma(n, constant<V>(-0x1.921fb6p+1f, -0x1.921fb54442d18p+1), a);
  r = fma(n, constant<V>(0x1.777a5cp-24f, -0x1.1a62633145c07p-53), r);
  return fma(n, constant<V>(0x1.ee59dap-49f, 0x1.f1976b7ed8fbcp-109), r);
}

// sin(a - n pi), negated where the integer in the low bits of `parity` is odd.
template <class V>
ELEMWISE_INLINE V reduced_sin(V a, V n, V parity) {
  const V r = reduced_angle(a, n);
  const V z = r * r;
  const V sine = fma(z * sin_polynomial(z), r, r);
  const V bounded = limit(sine, splat<V>(-1), splat<V>(1));
  return bit_cast<V>(to_bits(bounded) ^ (to_bits(parity) << (8 * sizeof(Lane<V>) - 1)));
}

template <class V>
ELEMWISE_INLINE V reduction_limit() {
  return constant<V>(0x1p17f, 0x1p30);
}

enum class Circular { kSin, kCos, kTan };

// Larger arguments need hundreds of bits of pi, which the C library has.
template <Circular kFunction, class V>
ELEMWISE_OUTLINE V patch_large_angles(V result, V x) {
  const auto from_libm = [](Lane<V> angle) {
    constexpr bool kIsSin = kFunction == Circular::kSin, kIsCos = kFunction == Circular::kCos;
    if constexpr (kIsFloat32<V>) {
      return kIsSin ? ::sinf(angle) : kIsCos ? ::cosf(angle) : ::tanf(angle);
    } else {
      return kIsSin ? ::sin(angle) : kIsCos ? ::cos(angle) : ::tan(angle);
    }
  };
  return patch_lanes(result, magnitude(x) > reduction_limit<V>(), from_libm, x);
}

template <class V>
ELEMWISE_INLINE V sin(V x) {
  const V a = magnitude(x);
  const V shifted = fma(a, splat<V>(1 / kPi), rounding_shift<V>());
  const V result = flip_sign(reduced_sin(a, shifted - rounding_shift<V>(), shifted), x);
  return any(a > reduction_limit<V>()) ? patch_large_angles<Circular::kSin>(result, x) : result;
}

// cos(a) = (-1)^k sin(a - (k - 1/2) pi).
template <class V>
ELEMWISE_INLINE V cos(V x) {
  const V a = magnitude(x), half = splat<V>(0.5);
  const V shifted = fma(a, splat<V>(1 / kPi), half) + rounding_shift<V>();
  const V result = reduced_sin(a, shifted - rounding_shift<V>() - half, shifted);
  return any(a > reduction_limit<V>()) ? patch_large_angles<Circular::kCos>(result, x) : result;
}

// With a = k pi / 2 + r and q = r cot(r), it is r / q for an even k, and -q / r for an odd one.
template <class V>
ELEMWISE_INLINE V tan(V x) {
  const V a = magnitude(x), shifted = fma(a, splat<V>(2 / kPi), rounding_shift<V>());
  const V r = reduced_angle(a, (shifted - rounding_shift<V>()) * Lane<V>(0.5));
  const V q = fma(cot_polynomial(r * r), r * r, splat<V>(1));
  const auto is_even = (to_bits(shifted) & 1) == 0;
  const V result = flip_sign(select(is_even, r, -q) / select(is_even, q, r), x);
  return any(a > reduction_limit<V>()) ? patch_large_angles<Circular::kTan>(result, x) : result;
}

// atan(a) = pi / 2 - atan(1 / a).
template <class V>
ELEMWISE_INLINE V atan(V x) {
  const V a = magnitude(x), t = select(a > 1, 1 / a, a), z = t * t;
  const V folded = fma(z * atan_polynomial(z), t, t);
  return flip_sign(select(a > 1, Lane<V>(kPi / 2) - folded, folded), x);
}

// asin(a) up to 1/2, and acos(a) / 2 = asin(sqrt((1 - a) / 2)) above it.
template <class V>
ELEMWISE_INLINE V folded_asin(V a) {
  const V half = splat<V>(0.5);
  const V z = select(a > half, fma(a, -half, half), a * a);
  const V s = select(a > half, sqrt(z), a);
  return fma(z * asin_polynomial(z), s, s);
}

template <class V>
ELEMWISE_INLINE V asin(V x) {
  const V a = magnitude(x), folded = folded_asin(a);
  return flip_sign(select(a > Lane<V>(0.5), fma(folded, splat<V>(-2), splat<V>(kPi / 2)), folded),
                   x);
}

template <class V>
ELEMWISE_INLINE V acos(V x) {
  const V a = magnitude(x), folded = flip_sign(folded_asin(a), x);
  const V outer = fma(folded, splat<V>(2), select(x < 0, splat<V>(kPi), V{}));
  return select(a > Lane<V>(0.5), outer, Lane<V>(kPi / 2) - folded);
}

}  // namespace elemwise::ELEMWISE_TARGET
