// The tail and the inverse of erf, and the logarithm of the gamma function with its derivative.
#pragma once

#include "math/power.h"
#include "math/trigonometric.h"

namespace elemwise::ELEMWISE_TARGET {

// An error in a^2 is the result's relative error, so the square is carried in two parts.
template <class V>
ELEMWISE_INLINE V erfc(V x) {
  const V a = lesser(constant<V>(10.125f, 27.5), magnitude(x)), q = a / (a + 3);
  const Extended<V> square = exact_product(a, a);
  ExpReduction<V> reduced(-square.high);
  reduced.r -= square.low;
  const V rest = fma(q, scaled_erfc_polynomial(q - Lane<V>(0.5)), splat<V>(1));
  const V tail = reduced.exp() / fma(a, splat<V>(1.772453850905516), rest);
  return select(x < 0, 2 - tail, tail);
}

// Replaces the ratios erfinv(x) / x where x is within 0.0034 of 1 or -1, or lies beyond.
template <class V>
ELEMWISE_OUTLINE V patch_erfinv_tail(V ratio, V gap, V w) {
  const V tail = erfinv_tail_polynomial(sqrt(w) - Lane<V>(3.5));
  return select(gap > 0, select(w < 5, ratio, tail), -with_log_limits(gap, gap));
}

template <class V>
ELEMWISE_INLINE V erfinv(V x) {
  const V gap = fma(-x, x, splat<V>(1)), w = -LogReduction<V>(gap).log();
  const V ratio = erfinv_polynomial(w - Lane<V>(2.5));
  return x * (any(!((gap > 0) & (w < 5))) ? patch_erfinv_tail(ratio, gap, w) : ratio);
}

// For a of 0 or more. A polynomial serves from 1 to 3, with the roots as factors. Below that,
// lgamma(a) = lgamma(a + 1) - log(a), and above it Stirling's series takes over.
template <class V>
ELEMWISE_OUTLINE V positive_lgamma(V a) {
  // log(a), less 1 from 1 on. Taking that from the rounded logarithm would cost two bits.
  const auto reduced = LogReduction<V>::of_any(a);
  const V high = fma(reduced.exponent, ln2_high<V>(), select(a < 1, V{}, splat<V>(-1)));
  const V low = fma(reduced.exponent, ln2_low<V>(), LogReduction<V>(V{}, reduced.f).log());
  const V logged = with_log_limits(a, high + low), inverse = 1 / a, t = select(a < 1, a - 1, a - 2);
  const V near =
      fma(select(a < 1, a, a - 1) * t, lgamma_polynomial(t), select(a < 1, -logged, V{}));
  const V rest = fma(inverse, stirling_polynomial(inverse * inverse), splat<V>(0.4189385332046728));
  return select(a < 3, near, fma(a - Lane<V>(0.5), logged, rest));
}

// Gamma(-a) Gamma(a) = -pi / (a sin(pi a)).
template <class V>
ELEMWISE_OUTLINE V reflected_lgamma(V a, V lgamma_a) {
  const V gap = magnitude(a - round_even(a)), angle = gap * Lane<V>(kPi), z = angle * angle;
  const V sine_over_pi = fma(z * sin_polynomial(z), gap, gap);
  return select(gap > 0, -(log(sine_over_pi) + log(a) + lgamma_a), infinity<V>());
}

template <class V>
ELEMWISE_INLINE V lgamma(V x) {
  const V result = positive_lgamma(magnitude(x));
  if (!any(x < 0)) return result;
  return select(x < 0, reflected_lgamma(-x, result), result);
}

// In the same three ranges, with digamma(a) = digamma(a + 1) - 1 / a.
template <class V>
ELEMWISE_OUTLINE V positive_digamma(V a) {
  const V inverse = 1 / a, z = inverse * inverse, t = select(a < 1, a - 1, a - 2);
  const V root = constant<V>(0x1.762d86p+0f, 0x1.762d86356be3fp+0);
  const V offset =
      a - select(a < 1, root - 1, root) - constant<V>(0x1.ab5f2p-27f, 0x1.b86a722197829p-54);
  const V near = fma(offset, digamma_polynomial(t), select(a < 1, -inverse, V{}));
  return select(a < 3, near, log(a) - fma(z, digamma_tail_polynomial(z), inverse * Lane<V>(0.5)));
}

// pi cot(pi x), and NaN at its poles.
template <class V>
ELEMWISE_OUTLINE V pi_cot_pi(V x) {
  const V gap = x - round_even(x), a = magnitude(gap);
  const auto is_steep = a < Lane<V>(0.25);
  const V t = select(is_steep, a, Lane<V>(0.5) - a), z = square(t * Lane<V>(kPi));
  const V q = fma(cot_polynomial(z), z, splat<V>(1));
  return select(a > 0, flip_sign(select(is_steep, q / t, t * Lane<V>(kPi * kPi) / q), gap),
                not_a_number<V>());
}

// digamma(x) = digamma(1 - x) - pi cot(pi x).
template <class V>
ELEMWISE_INLINE V digamma(V x) {
  const V result = positive_digamma(select(x < 0, 1 - x, x));
  if (!any(x < 0)) return result;
  return select(x < 0, result - pi_cot_pi(x), result);
}

}  // namespace elemwise::ELEMWISE_TARGET
