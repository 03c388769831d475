// Conversions between dtypes.
#pragma once

#include "math/floats.h"

namespace elemwise::ELEMWISE_TARGET {

// One number, in a form that compilers vectorize. A float that becomes an integer is truncated and
// saturated, and NaN gives 0.
template <class To, class From>
ELEMWISE_INLINE To convert(From x) {
  if constexpr (kIsSame<To, bool>) {
    return x != 0;
  } else if constexpr (kIsFloat<From> && !kIsFloat<To>) {
    constexpr To kMax = To(Unsigned<To>(-1) >> kIsSigned<To>), kMin = To(~kMax);
    constexpr From kPastMax = From(kMax / 2 + 1) * 2;
    const From floored = greater(x == x ? x : From(0), From(kMin));
    if constexpr (sizeof(To) < sizeof(int32_t)) {
      return To(int32_t(lesser(floored, From(kMax))));
    } else {
      const To truncated = To(floored < kPastMax ? floored : From(0));
      return floored < kPastMax ? truncated : kMax;
    }
  } else {
    return To(x);
  }
}

// The rest take and give 16-bit patterns, mostly in 32-bit lanes, and round to nearest even.

// The result is in the high half of the lane, unless `x` is NaN.
template <class V>
ELEMWISE_INLINE Unsigned<V> round_number_to_bfloat16(V x) {
  const Unsigned<V> bits = to_bits(x), below_half = bits + 0x7fff;
  return select((bits & 0x10000) != 0, below_half + 1, below_half);
}

template <class V>
ELEMWISE_INLINE Unsigned<V> round_to_bfloat16(V x) {
  return select(x != x, ~Unsigned<V>{}, round_number_to_bfloat16(x));
}

// Gives the rounded value as a float32. A NaN stays as it is.
template <class V>
ELEMWISE_INLINE V nearest_bfloat16(V x) {
  return select(x == x, bit_cast<V>(round_number_to_bfloat16(x) & 0xffff0000), x);
}

// The same from the two halves of each float, in 16-bit lanes, which does twice as many at a time.
// A NaN must show in its high half, as a quiet one does.
template <class V>
ELEMWISE_INLINE V round_halves_to_bfloat16(V high, V low) {
  const auto rounds_up = ((low | (high & 1)) ^ int16_t{INT16_MIN}) > 0;
  const Unsigned<V> bits = to_bits(high);
  // The maxima undo the carry out of a NaN that is all ones.
  return greater(V(greater(select(rounds_up, bits + 1, bits), bits)), high);
}

// For processors without the instruction. An addition lines the mantissa up and rounds it.
template <class V>
ELEMWISE_INLINE Unsigned<V> round_to_float16(V x) {
  using Bits = Unsigned<V>;
  const V a = lesser(magnitude(x), splat<V>(65536));
  const Bits binade = to_bits(greater(a, splat<V>(0x1p-14f))) & 0x7f800000;
  const Bits shift = binade + (13 << 23);
  const Bits mantissa = to_bits(a + bit_cast<V>(shift)) - shift;
  const Bits finite = ((binade >> 13) - (113 << 10)) + mantissa;
  return select(x == x, finite, splat<Bits>(0x7e00)) | ((to_bits(x) >> 16) & 0x8000);
}

template <class V>
ELEMWISE_INLINE V from_float16(Unsigned<V> bits) {
  const Unsigned<V> moved = (bits & 0x7fff) << 13;
  const V subnormal = bit_cast<V>(moved + (113 << 23)) - 0x1p-14f;
  const V normal =
      bit_cast<V>(select(moved >= (31 << 23), moved | 0x7f800000, moved + (112 << 23)));
  return flip_sign(select(moved < (1 << 23), subnormal, normal), bit_cast<V>(bits << 16));
}

}  // namespace elemwise::ELEMWISE_TARGET
