// exp, log and their kin. docs/reference/numerics.md has the errors of all these functions.
#pragma once

#include "math/polynomials.h"

namespace elemwise::ELEMWISE_TARGET {

inline constexpr double kLog2E = 1.4426950408889634, kLn2 = 0.6931471805599453;

// log(2) in two parts. The first is short enough for its product with any exponent to be exact.
template <class V>
ELEMWISE_INLINE V ln2_high() {
  return constant<V>(0x1.62e4p-1f, 0x1.62e42fefa38p-1);
}
template <class V>
ELEMWISE_INLINE V ln2_low() {
  return constant<V>(0x1.7f7d1cp-20f, 0x1.ef35793c7673p-45);
}

// x 2^n for an x near 1, in two steps so that subnormal results and overflow come out right.
// `biased` has n plus the exponent bias in its low bits. AVX-512 overloads this, and reads n.
template <class V>
ELEMWISE_INLINE V times_power_of_two(V x, V /*n*/, Unsigned<V> biased) {
  const Unsigned<V> doubly_biased = biased + kExponentBias<V>;
  const Unsigned<V> half = doubly_biased >> 1;
  return x * bit_cast<V>(half << kMantissaBits<V>) *
         bit_cast<V>((doubly_biased - half) << kMantissaBits<V>);
}

// x = n log(2) + r with |r| <= log(2) / 2.
template <class V>
struct ExpReduction {
  Unsigned<V> biased;  // n plus the exponent bias, in the low bits
  V r;

  ELEMWISE_INLINE ExpReduction(Unsigned<V> biased, V r) : biased(biased), r(r) {}

  // The scales are then 2^raised times as large.
  ELEMWISE_INLINE explicit ExpReduction(V x, int raised = 0) {
    const V shift = rounding_shift<V>() + Lane<V>(kExponentBias<V> + raised);
    const V shifted = fma(x, splat<V>(kLog2E), shift);
    const V n = shifted - shift;
    biased = to_bits(shifted);
    r = fma(n, -ln2_low<V>(), fma(n, -ln2_high<V>(), x));
  }

  // 2^n, for n within the exponent range. One step outside it gives zero or infinity.
  ELEMWISE_INLINE V scale() const { return bit_cast<V>(biased << kMantissaBits<V>); }

  // 2^n / 4, which is finite wherever sinh is.
  ELEMWISE_INLINE V quarter_scale() const { return bit_cast<V>((biased - 2) << kMantissaBits<V>); }

  ELEMWISE_INLINE V expm1_r() const { return fma(r * r, exp_polynomial(r), r); }

  ELEMWISE_INLINE V exp_r() const {
    const V one = splat<V>(1);
    return fma(fma(exp_polynomial(r), r, one), r, one);
  }

  ELEMWISE_INLINE V exp() const {
    const V n = bit_cast<V>(biased) - (rounding_shift<V>() + Lane<V>(kExponentBias<V>));
    return times_power_of_two(exp_r(), n, biased);
  }
};

// Beyond this magnitude e^x is zero or infinite.
template <class V>
ELEMWISE_INLINE V exp_saturation() {
  return constant<V>(105.0f, 750.0);
}

template <class V>
ELEMWISE_INLINE V exp(V x) {
  return ExpReduction<V>(limit(x, -exp_saturation<V>(), exp_saturation<V>())).exp();
}

// The bits of exp, for an x that is not positive, in three quarters of the time.
template <class V>
ELEMWISE_INLINE V exp_up_to_zero(V x) {
  // At this bound the scale is zero. Intel's processors take a hundred cycles over a product that
  // underflows, as a masked score's would otherwise.
  const ExpReduction<V> reduced(greater(constant<V>(-132.4f, -753.5), x), 64);
  return reduced.exp_r() * reduced.scale() * Lane<V>(0x1p-64);
}

// 1 + e^x. It overflows half a binade early, which its reciprocal does not notice.
template <class V>
ELEMWISE_INLINE V one_plus_exp(V x) {
  const ExpReduction<V> reduced(limit(x, splat<V>(-40), constant<V>(88.75f, 709.75)));
  return fma(reduced.exp_r(), reduced.scale(), splat<V>(1));
}

// e^x - 1 for |x| < 80, accurate near zero too.
template <class V>
ELEMWISE_INLINE V bounded_expm1(V x) {
  const ExpReduction<V> reduced(x);
  return fma(reduced.expm1_r(), reduced.scale(), reduced.scale() - 1);
}

template <class V>
ELEMWISE_INLINE V exp2(V x) {
  const V bounded = limit(x, constant<V>(-152.0f, -1080.0), constant<V>(129.0f, 1025.0));
  const V shift = rounding_shift<V>() + Lane<V>(kExponentBias<V>), shifted = bounded + shift;
  return ExpReduction<V>(to_bits(shifted), (bounded - (shifted - shift)) * Lane<V>(kLn2)).exp();
}

// Just past where sinh and cosh overflow.
template <class V>
ELEMWISE_INLINE V hyperbolic_saturation() {
  return constant<V>(89.5f, 710.6);
}

// (e^x - 1) / 4, for x of -40 or more. A subnormal x would lose bits.
template <class V>
ELEMWISE_INLINE V quarter_expm1(V x) {
  const ExpReduction<V> reduced(lesser(hyperbolic_saturation<V>(), x));
  return fma(reduced.expm1_r(), reduced.quarter_scale(), reduced.quarter_scale() - Lane<V>(0.25));
}

// For a function that rounds to x near zero.
template <class V>
ELEMWISE_INLINE V unless_tiny(V x, V result) {
  return select(magnitude(x) < Lane<V>(0x1p-60), x, result);
}

template <class V>
ELEMWISE_INLINE V expm1(V x) {
  return unless_tiny(x, quarter_expm1(greater(splat<V>(-40), x)) * 4);
}

// (t + t / (t + 1)) / 2 with t = e^|x| - 1, in which nothing cancels.
template <class V>
ELEMWISE_INLINE V sinh(V x) {
  const V quarter = quarter_expm1(magnitude(x)), half = splat<V>(0.5), two = splat<V>(2);
  return unless_tiny(x, flip_sign(fma(quarter, two, quarter / fma(quarter, two, half)), x));
}

template <class V>
ELEMWISE_INLINE V cosh(V x) {
  const ExpReduction<V> reduced(lesser(hyperbolic_saturation<V>(), magnitude(x)));
  const V quarter = reduced.exp_r() * reduced.quarter_scale();
  return fma(quarter, splat<V>(2), Lane<V>(0.125) / quarter);
}

template <class V>
ELEMWISE_INLINE V smallest_normal() {
  return constant<V>(0x1p-126f, 0x1p-1022);
}

template <class V>
ELEMWISE_INLINE auto is_positive_normal(V x) {
  return (x >= smallest_normal<V>()) & (x < infinity<V>());
}

// x = 2^exponent (1 + f) with 1 + f between sqrt(1/2) and sqrt(2).
template <class V>
struct LogReduction {
  V exponent, f;

  ELEMWISE_INLINE LogReduction(V exponent, V f) : exponent(exponent), f(f) {}

  // For a positive normal x.
  ELEMWISE_INLINE explicit LogReduction(V x) {
    const auto sqrt_half = to_bits(splat<V>(0.7071067811865476));
    const Unsigned<V> moved = to_bits(x) + (to_bits(splat<V>(1)) - sqrt_half);
    const auto mantissa_mask = to_bits(smallest_normal<V>()) - 1;
    exponent = from_small_integer<V>((moved >> kMantissaBits<V>)-kExponentBias<V>);
    f = bit_cast<V>((moved & mantissa_mask) + sqrt_half) - 1;
  }

  // For a positive x that may be subnormal.
  static ELEMWISE_INLINE LogReduction of_any(V x) {
    const auto subnormal = x < smallest_normal<V>();
    LogReduction reduced(select(subnormal, x * Lane<V>(0x1p60), x));
    reduced.exponent = select(subnormal, reduced.exponent - 60, reduced.exponent);
    return reduced;
  }

  // log(1 + f) = 2 atanh(s) for s = f / (2 + f), and 2s = f - sf keeps the leading term exact.
  ELEMWISE_INLINE V log() const {
    const V s = f / (f + 2), z = s * s;
    const V correction = fma(s, fma(z, log_polynomial(z), -f), exponent * ln2_low<V>());
    return fma(exponent, ln2_high<V>(), f + correction);
  }

  // A base of 0 stands for e. The exponent is kept apart, so that powers of the base are exact.
  template <int kBase>
  ELEMWISE_INLINE V in_base() const {
    if constexpr (kBase == 0) return log();
    const V s = f / (f + 2), z = s * s, rest = s * fma(z, log_polynomial(z), -f);
    if constexpr (kBase == 2) return fma(f + rest, splat<V>(kLog2E), exponent);
    const V low = exponent * constant<V>(-0x1.ec10cp-27f, -0x1.9dc1da994fd21p-59);
    const V high = constant<V>(0x1.344136p-2f, 0x1.34413509f79ffp-2);
    return fma(exponent, high, fma(f + rest, splat<V>(0.4342944819032518), low));
  }
};

// log(x) where x is positive and finite, given as `regular`; its limits and NaN elsewhere.
template <class V>
ELEMWISE_INLINE V with_log_limits(V x, V regular) {
  const V not_positive = select(x == 0, -infinity<V>(), not_a_number<V>());
  return select(x > 0, select(x < infinity<V>(), regular, x), not_positive);
}

template <int kBase, class V>
ELEMWISE_INLINE V logarithm(V x) {
  if (ELEMWISE_UNLIKELY(any(!is_positive_normal(x)))) {
    return with_log_limits(x, LogReduction<V>::of_any(x).template in_base<kBase>());
  }
  return LogReduction<V>(x).template in_base<kBase>();
}

template <class V>
ELEMWISE_INLINE V log(V x) {
  return logarithm<0>(x);
}

// The rounded sum only chooses the exponent, unless it is so large that the 1 does not matter.
template <class V>
ELEMWISE_INLINE V log1p(V x) {
  const V sum = x + 1;
  LogReduction<V> reduced(sum);
  const V scale = bit_cast<V>(to_bits(splat<V>(1)) + to_bits(reduced.f + 1) - to_bits(sum));
  reduced.f = select(x < Lane<V>(0x1p60), fma(x, scale, scale - 1), reduced.f);
  return with_log_limits(sum, flip_sign(magnitude(reduced.log()), x));
}

}  // namespace elemwise::ELEMWISE_TARGET
