// Floats of 8 and 4 bits. The *code* of one is its bits read as a number. Formulas take and give
// codes in float32, so that they are steps like any other.
#pragma once

#include "math/floats.h"

namespace elemwise::ELEMWISE_TARGET {

struct E4M3 {
  static constexpr int kExponentBits = 4, kMantissaBits = 3;
  static constexpr float kLimit = 448;  // larger magnitudes are encoded as this one
};
struct E5M2 {
  static constexpr int kExponentBits = 5, kMantissaBits = 2;
  static constexpr float kLimit = 65536;  // which has the code of infinity
};
struct E2M1 {
  static constexpr int kExponentBits = 2, kMantissaBits = 1;
  static constexpr float kLimit = 6;
};

template <class Format>
struct Minifloat : Format {
  static constexpr int kSignPosition = Format::kExponentBits + Format::kMantissaBits;
  static constexpr int kDroppedBits = 23 - Format::kMantissaBits;
  static constexpr uint32_t kSign = 1 << kSignPosition;
  // What float32's exponent field has more than this format's.
  static constexpr uint32_t kRebias = 128 - (1 << (Format::kExponentBits - 1));
  static constexpr float kLeastNormal = 4.0f / (1 << (1 << (Format::kExponentBits - 1)));
};

// Rounds to even. NaN gets the code with all bits set but the sign's, or 0 in E2M1, which has none.
template <class Format, class V>
ELEMWISE_INLINE Unsigned<V> code_of(V x) {
  using F = Minifloat<Format>;
  using Bits = Unsigned<V>;
  const V size = lesser(magnitude(x), splat<V>(F::kLimit));
  const Bits binade = to_bits(greater(size, splat<V>(F::kLeastNormal))) & 0x7f800000;
  // The last place of this number is the format's at that size. Its low bits hold the code of the
  // binade before, and the addition carries the rounded mantissa into them.
  constexpr uint32_t kOffset = (F::kDroppedBits << 23) - ((F::kRebias + 1) << F::kMantissaBits);
  const V shift = bit_cast<V>(binade + (binade >> F::kDroppedBits) + kOffset);
  const Bits is_nan = select(x != x, ~Bits{}, Bits{});
  const Bits sign = to_bits(x) >> 31 << F::kSignPosition, rounded = to_bits(size + shift);
  if constexpr (kIsSame<Format, E2M1>) {
    return ((rounded & (F::kSign - 1)) | sign) & ~is_nan;
  } else {
    return ((rounded | is_nan) & (F::kSign - 1)) | sign;
  }
}

template <class Format, class V>
ELEMWISE_INLINE V encode_minifloat(V x) {
  return from_small_integer<V>(code_of<Format>(x));
}

// Bits above the sign's are ignored.
template <class Format, class V>
ELEMWISE_INLINE V value_of_code(Unsigned<V> bits) {
  using F = Minifloat<Format>;
  using Bits = Unsigned<V>;
  const V normal = bit_cast<V>(((bits & (F::kSign - 1)) << F::kDroppedBits) + (F::kRebias << 23));
  // The second is the lesser only where the exponent field is 0, and is then the subnormal's value.
  Bits size = to_bits(lesser(normal, normal + normal - F::kLeastNormal));
  if constexpr (kIsSame<Format, E4M3>)
    size |= select(normal > F::kLimit, splat<Bits>(0x7fc00000), Bits{});
  if constexpr (kIsSame<Format, E5M2>)
    size |= select(normal >= F::kLimit, splat<Bits>(0x7f800000), Bits{});
  return flip_sign(bit_cast<V>(size), bit_cast<V>(bits << (31 - F::kSignPosition)));
}

template <class Format, class V>
ELEMWISE_INLINE V decode_minifloat(V code) {
  return value_of_code<Format, V>(to_bits(code + rounding_shift<V>()));
}

// E8M0 is float32's exponent field alone, so this rounds towards 0.
template <class V>
ELEMWISE_INLINE V encode_e8m0(V x) {
  return from_small_integer<V>(to_bits(magnitude(x)) >> 23);
}

// The codes 0 and 255 are 2^-127 and NaN, which have the same first bit of the mantissa.
template <class V>
ELEMWISE_INLINE V decode_e8m0(V code) {
  using Bits = Unsigned<V>;
  const Bits power = (to_bits(code + rounding_shift<V>()) & 255) << 23;
  return bit_cast<V>(power | select(magnitude(code - 127.5f) > 127, splat<Bits>(1 << 22), Bits{}));
}

}  // namespace elemwise::ELEMWISE_TARGET
