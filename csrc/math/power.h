// pow, with C99's special values.
#pragma once

#include "math/arithmetic.h"
#include "math/exponential.h"

namespace elemwise::ELEMWISE_TARGET {

// An unevaluated sum, for a few more bits than V has.
template <class V>
struct Extended {
  V high, low;
};

// a + b exactly, provided that |a| >= |b| or a is 0.
template <class V>
ELEMWISE_INLINE Extended<V> exact_sum(V a, V b) {
  const V high = a + b;
  return {high, (a - high) + b};
}

template <class V>
ELEMWISE_INLINE Extended<V> exact_product(V a, V b) {
  const V high = a * b;
  return {high, fma(a, b, -high)};
}

// log(x) to about 11 extra bits: an error in y log(x), which reaches 745, is the relative error of
// the power. The series is 2 atanh(s) = 2s + 2/3 s^3 + ..., with two terms carried in two parts.
template <class V>
ELEMWISE_INLINE Extended<V> precise_log(LogReduction<V> reduced) {
  const V f = reduced.f, exponent = reduced.exponent;
  const Extended<V> divisor = exact_sum(splat<V>(2), f);
  const V inverse = 1 / divisor.high, s = f * inverse;
  const V s_low = fma(-s, divisor.low, fma(-s, divisor.high, f)) * inverse;

  const Extended<V> square = exact_product(s, s), cube = exact_product(square.high, s);
  const V z = square.high, two_thirds = splat<V>(2.0 / 3);
  const V two_thirds_low = constant<V>(-0x1.555556p-26f, 0x1.5555555555555p-55);
  const Extended<V> cubic = exact_product(cube.high, two_thirds);
  V low = fma(fma(square.low, s, cube.low), two_thirds, cubic.low);
  low = fma(s_low + s_low, fma(z, z, z) + 1, low);  // times the derivative, 2 / (1 - s^2)

  const Extended<V> series = exact_sum(s + s, cubic.high);
  const Extended<V> total = exact_sum(exponent * ln2_high<V>(), series.high);
  low = fma(exponent, ln2_low<V>(), low + series.low + total.low);
  low = fma(cube.high, fma(z, precise_log_polynomial(z), two_thirds_low), low);
  return exact_sum(total.high, low);
}

template <class V>
ELEMWISE_INLINE V exp_of_product(V y, Extended<V> log_x) {
  const Extended<V> product = exact_product(y, log_x.high);
  const V bounded = limit(product.high, -exp_saturation<V>(), exp_saturation<V>());
  ExpReduction<V> reduced(bounded);
  reduced.r += select(bounded == product.high, fma(y, log_x.low, product.low), V{});
  return reduced.exp();
}

template <class V>
ELEMWISE_INLINE V square(V x) {
  return mul(x, x);
}

template <class V>
ELEMWISE_INLINE V cube(V x) {
  return mul(square(x), x);
}

// Unlike sqrt, pow(x, 1/2) is +0 at -0 and +infinity at -infinity.
template <class V>
ELEMWISE_INLINE V half_power(V x) {
  return sqrt(select(x == -infinity<V>(), infinity<V>(), x + 0));
}

// Every case of pow but the common one. The exponents that have a short form get it here too, so
// that a number exponent, which runs the short form alone, gives the same bits as a tensor.
template <class V>
ELEMWISE_OUTLINE V irregular_power(V x, V y) {
  const V a = magnitude(x);
  Extended<V> log_a = precise_log(LogReduction<V>::of_any(a));
  log_a.high = with_log_limits(a, log_a.high);
  V result = exp_of_product(y, log_a);

  const V halved = y * Lane<V>(0.5);
  const V for_integer = select(floor(halved) != halved, flip_sign(result, x), result);
  const V for_fraction = select((x < 0) & (a < infinity<V>()), not_a_number<V>(), result);
  result = select(floor(y) == y, for_integer, for_fraction);
  const auto is_one = (y == 0) | (x == 1) | ((a == 1) & (magnitude(y) == infinity<V>()));
  result = select(is_one, splat<V>(1), result);

  const V base = select(y < 0, 1 / x, x), root = half_power(x);
  result = select(magnitude(y) == 1, base, result);
  result = select(magnitude(y) == 2, square(base), result);
  result = select(y == 3, cube(x), result);
  return select(magnitude(y) == Lane<V>(0.5), select(y < 0, 1 / root, root), result);
}

template <class V>
ELEMWISE_INLINE V float_power(V x, V y) {
  const V b = magnitude(y);
  const auto is_ordinary = is_positive_normal(x) & (b < infinity<V>());
  const auto has_short_form = (b == Lane<V>(0.5)) | (b == 1) | (b == 2) | (y == 3);
  if (any((!is_ordinary) | has_short_form)) {
    return irregular_power(x, y);
  }
  return exp_of_product(y, precise_log(LogReduction<V>(x)));
}

// A negative exponent truncates the true power, as in PyTorch: 0 unless the base is 1 or -1.
template <class V>
ELEMWISE_INLINE V integer_power(V x, V y) {
  V result = splat<V>(1);
  Unsigned<V> bits = to_bits(y);
  if constexpr (kIsSigned<V>) {
    result = select((y < 0) & (abs(x) != 1), V{}, result);
    bits = to_bits(select(y < 0, V(y & 1), y));
  }
  for (; any(bits != 0); bits >>= 1, x = square(x)) {
    result = select((bits & 1) != 0, mul(result, x), result);
  }
  return result;
}

template <class V>
ELEMWISE_INLINE V pow(V x, V y) {
  if constexpr (kIsFloat<V>) {
    return float_power(x, y);
  } else {
    return integer_power(x, y);
  }
}

}  // namespace elemwise::ELEMWISE_TARGET
