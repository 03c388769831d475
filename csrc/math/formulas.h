// One formula for each op that has kernels, over a number or a vector of the compute type. Bool is
// computed as uint8 holding 0 or 1. A comparison gives a mask.
#pragma once

#include "math/activation.h"
#include "math/conversion.h"
#include "math/division.h"
#include "math/minifloats.h"
#include "math/op_table.h"
#include "math/power.h"
#include "math/quantization.h"
#include "math/special.h"
#include "math/trigonometric.h"

namespace elemwise::ELEMWISE_TARGET::formula {

#define ELEMWISE_FORMULA(name, parameters, expression) \
  struct name##_op {                                   \
    template <class V>                                 \
    static ELEMWISE_INLINE auto apply parameters {     \
      return expression;                               \
    }                                                  \
  };
#define ELEMWISE_UNARY(name, expression) ELEMWISE_FORMULA(name, (V x), expression)
#define ELEMWISE_BINARY(name, expression) ELEMWISE_FORMULA(name, (V x, V y), expression)
#define ELEMWISE_TERNARY(name, expression) ELEMWISE_FORMULA(name, (V x, V y, V z), expression)

ELEMWISE_BINARY(add, add(x, y))
ELEMWISE_BINARY(sub, sub(x, y))
ELEMWISE_BINARY(mul, mul(x, y))
ELEMWISE_BINARY(div, x / y)
ELEMWISE_BINARY(floor_divide, floor_divide(x, y))
ELEMWISE_BINARY(remainder, remainder(x, y))
ELEMWISE_BINARY(pow, pow(x, y))
ELEMWISE_BINARY(minimum, minimum(x, y))
ELEMWISE_BINARY(maximum, maximum(x, y))

ELEMWISE_BINARY(gt, x > y)
ELEMWISE_BINARY(ge, x >= y)
ELEMWISE_BINARY(lt, x < y)
ELEMWISE_BINARY(le, x <= y)
ELEMWISE_BINARY(eq, x == y)
ELEMWISE_BINARY(ne, x != y)

ELEMWISE_BINARY(logical_and, (x != 0) & (y != 0))
ELEMWISE_BINARY(logical_or, (x != 0) | (y != 0))
ELEMWISE_BINARY(logical_xor, (x != 0) ^ (y != 0))
ELEMWISE_UNARY(logical_not, x == 0)

ELEMWISE_BINARY(add_relu, relu(add(x, y)))
ELEMWISE_BINARY(add_sigmoid, sigmoid(x + y))
ELEMWISE_BINARY(add_tanh, tanh(x + y))
ELEMWISE_BINARY(add_hardswish, hardswish(x + y))

ELEMWISE_UNARY(neg, neg(x))
ELEMWISE_UNARY(abs, abs(x))
ELEMWISE_UNARY(reciprocal, 1 / x)
ELEMWISE_UNARY(sqrt, sqrt(x))
ELEMWISE_UNARY(rsqrt, 1 / sqrt(x))
ELEMWISE_UNARY(exp, exp(x))
ELEMWISE_UNARY(log, log(x))
ELEMWISE_UNARY(sin, sin(x))
ELEMWISE_UNARY(cos, cos(x))
ELEMWISE_UNARY(asin, asin(x))
ELEMWISE_UNARY(acos, acos(x))
ELEMWISE_UNARY(erf, erf(x))
ELEMWISE_UNARY(ceil, ceil(x))
ELEMWISE_UNARY(floor, floor(x))
ELEMWISE_UNARY(round, round_even(x))

ELEMWISE_UNARY(relu, relu(x))
ELEMWISE_UNARY(sigmoid, sigmoid(x))
ELEMWISE_UNARY(tanh, tanh(x))
ELEMWISE_UNARY(silu, silu(x))
ELEMWISE_UNARY(gelu, gelu(x))
ELEMWISE_UNARY(gelu_tanh, gelu_tanh(x))
ELEMWISE_UNARY(hardswish, hardswish(x))
ELEMWISE_UNARY(softplus, softplus(x))

ELEMWISE_TERNARY(where, select(x != 0, y, z))
ELEMWISE_TERNARY(clamp, minimum(maximum(x, y), z))
ELEMWISE_TERNARY(mul_add, mul_add(x, y, z))
ELEMWISE_UNARY(cast, x)

ELEMWISE_UNARY(expm1, expm1(x))
ELEMWISE_UNARY(log1p, log1p(x))
ELEMWISE_UNARY(log2, logarithm<2>(x))
ELEMWISE_UNARY(log10, logarithm<10>(x))
ELEMWISE_UNARY(exp2, exp2(x))
ELEMWISE_UNARY(tan, tan(x))
ELEMWISE_UNARY(atan, atan(x))
ELEMWISE_UNARY(sinh, sinh(x))
ELEMWISE_UNARY(cosh, cosh(x))
ELEMWISE_UNARY(erfc, erfc(x))
ELEMWISE_UNARY(erfinv, erfinv(x))
ELEMWISE_UNARY(sign, select(magnitude(x) > 0, flip_sign(splat<V>(1), x), V{}))
ELEMWISE_UNARY(trunc, flip_sign(floor(magnitude(x)), x))

ELEMWISE_BINARY(bitwise_and, V(x& y))
ELEMWISE_BINARY(bitwise_or, V(x | y))
ELEMWISE_BINARY(bitwise_xor, V(x ^ y))
ELEMWISE_BINARY(bitwise_left_shift, shifted<true>(x, y))
ELEMWISE_BINARY(bitwise_right_shift, shifted<false>(x, y))

ELEMWISE_BINARY(copysign, flip_sign(magnitude(x), y))
ELEMWISE_UNARY(lgamma, lgamma(x))
ELEMWISE_UNARY(digamma, digamma(x))
ELEMWISE_UNARY(square, square(x))
ELEMWISE_UNARY(cube, cube(x))
ELEMWISE_UNARY(inverse_square, square(1 / x))
ELEMWISE_UNARY(root, half_power(x))
ELEMWISE_UNARY(inverse_root, 1 / half_power(x))
ELEMWISE_UNARY(exp_up_to_zero, exp_up_to_zero(x))
ELEMWISE_TERNARY(bound, lesser(z, select(x <= y, y, x)))  // clamp, if no bound is NaN or -0
ELEMWISE_BINARY(product_even, round_even(nan_to_zero(x* y)))
ELEMWISE_BINARY(product_away, round_away(nan_to_zero(x* y)))

ELEMWISE_UNARY(encode_e4m3, encode_minifloat<E4M3>(x))
ELEMWISE_UNARY(decode_e4m3, decode_minifloat<E4M3>(x))
ELEMWISE_UNARY(encode_e5m2, encode_minifloat<E5M2>(x))
ELEMWISE_UNARY(decode_e5m2, decode_minifloat<E5M2>(x))
ELEMWISE_UNARY(encode_e8m0, encode_e8m0(x))
ELEMWISE_UNARY(decode_e8m0, decode_e8m0(x))
ELEMWISE_UNARY(encode_e2m1, encode_minifloat<E2M1>(x))
ELEMWISE_UNARY(decode_e2m1, decode_minifloat<E2M1>(x))

// Each back end tests these results itself.
#define X(name, ...) ELEMWISE_UNARY(name, x != 0)
ELEMWISE_CHECK_OPS(X)
#undef X

}  // namespace elemwise::ELEMWISE_TARGET::formula
