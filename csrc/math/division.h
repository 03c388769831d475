// Python's // and %.
#pragma once

#include "math/arithmetic.h"

namespace elemwise::ELEMWISE_TARGET {

template <class V, class Mask>
ELEMWISE_OUTLINE V patch_fmod(V result, Mask mask, V a, V b) {
  const auto from_libm = [](Lane<V> dividend, Lane<V> divisor) {
    if constexpr (kIsFloat32<V>) {
      return ::fmodf(dividend, divisor);
    } else {
      return ::fmod(dividend, divisor);
    }
  };
  return patch_lanes(result, mask, from_libm, a, b);
}

// C's fmod, which is exact. While the quotient's integer part is representable, the rounded
// quotient exceeds it by at most one, and the FMA gives the residue with no rounding.
template <class V>
ELEMWISE_INLINE V exact_fmod(V x, V y) {
  const V a = magnitude(x), b = magnitude(y), quotient = floor(a / b);
  V residue = fma(-quotient, b, a);
  residue = select(residue < 0, residue + b, residue);
  const auto rare = (quotient >= constant<V>(0x1p23f, 0x1p52)) | (b == infinity<V>());
  return flip_sign(any(rare) ? patch_fmod(residue, rare, a, b) : residue, x);
}

// Gives 1 / y for `divide_by_inverse`, or NaN if that cannot take this divisor.
template <class V>
ELEMWISE_INLINE V inverse_for_division(V y) {
  return select((y > Lane<V>(0x1p-40)) & (y < Lane<V>(0x1p40)), 1 / y, not_a_number<V>());
}

// Gives x / y, correctly rounded, by a product and two FMAs (Brisebarre, Muller and Raina, 2004).
// That holds unless a step overflows, which ends in NaN, or x is tiny.
template <class V>
ELEMWISE_INLINE V quotient_by_inverse(V x, V y, V inverse) {
  const V guess = x * inverse;
  return fma(-fma(guess, y, -x), inverse, guess);
}

// Whether a step of `quotient_by_inverse` may underflow.
template <class V>
ELEMWISE_INLINE auto is_tiny_dividend(V x) {
  // Doubling the bits drops the sign, and zero wraps around to the largest.
  return to_bits(x) + to_bits(x) - 1 < to_bits(splat<V>(0x1p-70)) << 1;
}

// Gives x / y. Without `kToTheLastBit`, a quotient below 2^-30 is only some such number of the
// right sign.
template <bool kToTheLastBit, class V>
ELEMWISE_INLINE V divide_by_inverse(V x, V y, V inverse) {
  const V quotient = quotient_by_inverse(x, y, inverse);
  if (kToTheLastBit && any(is_tiny_dividend(x))) return x / y;
  return any(quotient != quotient) ? x / y : quotient;
}

template <class V>
ELEMWISE_INLINE auto has_opposite_sign(V residue, V divisor) {
  return flip_sign(residue, divisor) < 0;
}

// CPU vector units have no integer division, so it goes through a float type F that holds the
// operands exactly: floor(x / y) then is exact too. Each lane of F covers several integer lanes,
// which are taken out one field at a time, so that nothing moves between lanes.
template <class F, class V>
ELEMWISE_INLINE V floor_quotient_through(V x, V y) {
  using Bits = Unsigned<F>;
  constexpr int kWidth = 8 * sizeof(Lane<V>);
  constexpr Lane<Bits> kField = (Lane<Bits>(1) << kWidth) - 1;
  constexpr Lane<Bits> kOffset = kIsSigned<V> ? kField / 2 + 1 : 0;
  const F shift = rounding_shift<F>();
  const auto field = [&](V packed, int at) {
    const Bits offset_value =
        ((bit_cast<Bits>(packed) >> at) & kField) ^ (to_bits(shift) + kOffset);
    return bit_cast<F>(offset_value) - (shift + Lane<F>(kOffset));
  };
  Bits result{};
  for (int at = 0; at < int(8 * sizeof(Lane<F>)); at += kWidth) {
    result |= (to_bits(floor(field(x, at) / field(y, at)) + shift) & kField) << at;
  }
  return bit_cast<V>(result);
}

// For a divisor that is not zero.
template <class V>
ELEMWISE_INLINE V floor_quotient(V x, V y) {
  if constexpr (kLanes<V> == 1) {
    if (kIsSigned<V> && y == V(-1)) return neg(x);  // MIN / -1 would trap
    const V residue = x % y;
    return x / y - (kIsSigned<V> && residue != 0 && (residue ^ y) < 0);
  } else if constexpr (sizeof(Lane<V>) <= 2) {
    return floor_quotient_through<With<V, float>>(x, y);
  } else if constexpr (sizeof(Lane<V>) == 4) {
    return floor_quotient_through<With<V, double>>(x, y);
  } else {
    using F = With<V, double>;
    const F quotient = from_small_integer<F>(to_bits(x)) / from_small_integer<F>(to_bits(y));
    const V result =
        V(to_bits(floor(quotient) + rounding_shift<F>()) - to_bits(rounding_shift<F>()));
    constexpr uint64_t kSmall = uint64_t{1} << 50;
    const auto large = ((to_bits(x) + kSmall) | (to_bits(y) + kSmall)) >> 51 != 0;
    const auto one_lane = [](int64_t a, int64_t b) { return floor_quotient(a, b); };
    return any(large) ? patch_lanes(result, large, one_lane, x, y) : result;
  }
}

// Python's own steps, whose roundings show in a large quotient.
template <class V>
ELEMWISE_OUTLINE V floor_divide_by_residue(V x, V y) {
  const V residue = exact_fmod(x, y), quotient = x / y;
  V near_integer = (x - residue) / y;
  near_integer = select(has_opposite_sign(residue, y), near_integer - 1, near_integer);
  const V below = floor(near_integer);
  const V nearest = select(near_integer - below > Lane<V>(0.5), below + 1, below);
  return select(y == 0, quotient, select(near_integer == 0, flip_sign(V{}, quotient), nearest));
}

// An integer zero divisor gives 0.
template <class V>
ELEMWISE_INLINE V floor_divide(V x, V y) {
  if constexpr (kIsFloat<V>) {
    // This is too high by one if the division rounded up to an integer, which the FMA reveals.
    const V guess = floor(x / y), residue = fma(-guess, y, x);
    const auto rare = (magnitude(guess) >= constant<V>(0x1p21f, 0x1p50)) | (residue != residue);
    if (ELEMWISE_UNLIKELY(any(rare))) return floor_divide_by_residue(x, y);
    return select(has_opposite_sign(residue, y), guess - 1, guess);
  } else {
    return select(y == 0, V{}, floor_quotient(x, select(y == 0, splat<V>(1), y)));
  }
}

template <class V>
ELEMWISE_INLINE V remainder(V x, V y) {
  if constexpr (kIsFloat<V>) {
    const V residue = exact_fmod(x, y);
    return flip_sign(magnitude(select(has_opposite_sign(residue, y), residue + y, residue)), y);
  } else {
    const V divisor = select(y == 0, splat<V>(1), y);
    return sub(x, mul(floor_quotient(x, divisor), divisor));
  }
}

}  // namespace elemwise::ELEMWISE_TARGET
