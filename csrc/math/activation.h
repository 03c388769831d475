// The S-shaped functions and the activations made from them.
#pragma once

#include "math/exponential.h"

namespace elemwise::ELEMWISE_TARGET {

// e^r = (q + r) / (q - r) for q = r coth(r / 2), which has half as many terms as e^r itself. A
// function that divides anyway gets that division for nothing. Subnormal results may be 0.
template <class V>
ELEMWISE_INLINE V sigmoid(V x) {
  const ExpReduction<V> reduced(limit(x, constant<V>(-88.0f, -709.0), splat<V>(40)));
  const V r = reduced.r, q = fma(sigmoid_polynomial(r * r), r * r, splat<V>(2));
  const V above = (q + r) * reduced.scale();
  return above / (above + (q - r));
}

// x * sigmoid(-minus_gate). The floor on x makes the limit at -infinity 0 rather than NaN.
template <class V>
ELEMWISE_INLINE V gated(V x, V minus_gate) {
  return greater(splat<V>(-1000), x) / one_plus_exp(minus_gate);
}

template <class V>
ELEMWISE_INLINE V silu(V x) {
  return gated(x, -x);
}

// x (1 + tanh(u)) / 2 = x sigmoid(2u) with u = sqrt(2 / pi) (x + 0.044715 x^3).
template <class V>
ELEMWISE_INLINE V gelu_tanh(V x) {
  constexpr double kLinear = -2 * 0.7978845608028654;
  return gated(x, x * fma(x * x, splat<V>(kLinear * 0.044715), splat<V>(kLinear)));
}

// A GPU divides 0 by a slow path, and the inputs of tanh have often been through a ReLU or a mask.
template <class V>
ELEMWISE_INLINE V divide_by_positive(V x, V y) {
#ifdef __CUDA_ARCH__
  V nonzero = select(x == 0, y, x);
  if constexpr (kIsFloat32<V>) asm("" : "+f"(nonzero));  // or else the compiler would put x back
  return select(x == 0, x, nonzero / y);
#else
  return x / y;
#endif
}

// As sigmoid, with |x| = n log(2) / 2 + r, q = r coth(r) and h = (2^n - 1) / 2. One part of log(2)
// is enough, because the curve flattens faster than that part's error grows.
template <class V>
ELEMWISE_INLINE V tanh(V x) {
  const V a = lesser(splat<V>(20), magnitude(x));  // tanh(20) is 1 in both precisions
  const V shift = rounding_shift<V>() + Lane<V>(kExponentBias<V> - 1);
  const V shifted = fma(a, splat<V>(2 * kLog2E), shift);
  const V r = fma(shifted - shift, splat<V>(-0.6931471805599453 / 2), a);
  const V q = fma(tanh_polynomial(r * r), r * r, splat<V>(1));
  const V h = bit_cast<V>(to_bits(shifted) << kMantissaBits<V>) - Lane<V>(0.5);
  return flip_sign(divide_by_positive(fma(h, q + r, r), fma(h, q + r, q)), x);
}

// max(x, 0) + log(1 + t) with t = e^-|x|. The sum 1 + t, which would round t away, is never formed.
template <class V>
ELEMWISE_INLINE V softplus(V x) {
  const V t = exp(-magnitude(x)), half = splat<V>(0.5);
  const auto halved = t > Lane<V>(0.41421356237309515);
  const LogReduction<V> sum(select(halved, splat<V>(1), V{}),
                            select(halved, fma(t, half, -half), t));
  return greater(V{}, x) + sum.log();
}

// erf = -expm1(log(erfc)): one polynomial serves the whole range, with no branch.
template <class V>
ELEMWISE_INLINE V erf(V x) {
  const V a = lesser(constant<V>(4.0f, 6.0), magnitude(x));  // erf has rounded to 1 by then
  return flip_sign(magnitude(bounded_expm1(fma(-a, erfc_polynomial(a), -a))), x);
}

// x Phi(x) = max(x, 0) - |x| Phi(-|x|), which does not cancel for x < 0. The tail is 2^(n + r) for
// an integer n. Past its polynomial's interval it is negligible, and what is computed is not used.
template <class V>
ELEMWISE_INLINE V gelu(V x) {
  const V a = magnitude(x), slope = normal_tail_polynomial(a), shift = rounding_shift<V>() - 1;
  const V shifted = fma(-a, slope, shift), r = fma(-a, slope, shift - shifted);
  const V power = fma(exp2_polynomial(r), r, splat<V>(1));
  const V tail = bit_cast<V>(to_bits(power) + (to_bits(shifted) << kMantissaBits<V>));
  const V rectified = greater(splat<V>(-0.0), x);
  return select(a < constant<V>(5.65f, 8.5), fma(-a, tail, rectified), rectified);
}

// The gate is scaled before the product, which therefore cannot overflow.
template <class V>
ELEMWISE_INLINE V hardswish(V x) {
  const V floored = greater(splat<V>(-3), x);
  return floored * (lesser(splat<V>(6), floored + 3) * Lane<V>(1.0 / 6));
}

}  // namespace elemwise::ELEMWISE_TARGET
