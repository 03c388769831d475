// The S-shaped functions and the activations made from them.
#pragma once

#include "math/exponential.h"

namespace elemwise::ELEMWISE_TARGET {

template <class V>
ELEMWISE_INLINE V sigmoid(V x) {
  return 1 / one_plus_exp(-x);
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

template <class V>
ELEMWISE_INLINE V tanh(V x) {
  const V a = lesser(splat<V>(20), magnitude(x));  // tanh(20) is 1 in both precisions
  const V grown = bounded_expm1(a + a);
  return flip_sign(grown / (grown + 2), x);
}

// Where erfc_polynomial's interval ends; erf has rounded to 1 by then.
template <class V>
ELEMWISE_INLINE V erf_saturation() {
  return constant<V>(4.0f, 6.0);
}

template <class V>
ELEMWISE_INLINE V log_erfc(V a) {
  const V bounded = lesser(erf_saturation<V>(), a);
  return fma(-bounded, erfc_polynomial(bounded), -bounded);
}

// erf = -expm1(log(erfc)): one polynomial serves the whole range, with no branch.
template <class V>
ELEMWISE_INLINE V erf(V x) {
  return flip_sign(magnitude(bounded_expm1(log_erfc(magnitude(x)))), x);
}

// x Phi(x), from the tail Phi(-|x|) = erfc(|x| / sqrt(2)) / 2, which does not cancel for x < 0.
template <class V>
ELEMWISE_INLINE V gelu(V x) {
  const V a = magnitude(x) * Lane<V>(0.7071067811865476);
  const ExpReduction<V> reduced(log_erfc(a));
  const V tail = reduced.exp_r() * (reduced.scale() * Lane<V>(0.5));
  const V beyond = greater(splat<V>(-0.0), x);
  return a > erf_saturation<V>() ? beyond : x * (x < 0 ? tail : 1 - tail);
}

// The gate is scaled before the product, which therefore cannot overflow.
template <class V>
ELEMWISE_INLINE V hardswish(V x) {
  const V floored = greater(splat<V>(-3), x);
  return floored * (lesser(splat<V>(6), floored + 3) * Lane<V>(1.0 / 6));
}

}  // namespace elemwise::ELEMWISE_TARGET
