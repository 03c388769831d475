// The table of ops. Schemas, checks, kernels, tests and benchmarks all follow from it.
#pragma once

// Columns:
//   name     also that of its formula in formulas.h, or of its steps in passes/composites.cpp
//   arity
//   family   see Family in ir/op.h
//   domain   the compute types it takes: Any, Numeric (no bool), Float (integers are promoted),
//            Integral (no floats), Integer (no floats or bool)
//   range    what becomes of an integer number outside the compute type: it Wraps, stays Exact, or
//            is Refused
//   cost     Cheap ops are bound by memory; Costly ones are worth threads on smaller tensors
// clang-format off
#define ELEMWISE_PUBLIC_OPS(X)                                          \
  X(add,                 2, Arithmetic,    Any,      Wraps,   Cheap)    \
  X(sub,                 2, Arithmetic,    Numeric,  Wraps,   Cheap)    \
  X(mul,                 2, Arithmetic,    Any,      Wraps,   Cheap)    \
  X(div,                 2, Arithmetic,    Float,    Refused, Cheap)    \
  X(floor_divide,        2, Arithmetic,    Numeric,  Refused, Costly)   \
  X(remainder,           2, Arithmetic,    Numeric,  Refused, Costly)   \
  X(pow,                 2, Arithmetic,    Any,      Refused, Costly)   \
  X(minimum,             2, Arithmetic,    Any,      Refused, Cheap)    \
  X(maximum,             2, Arithmetic,    Any,      Refused, Cheap)    \
  X(gt,                  2, Comparison,    Any,      Exact,   Cheap)    \
  X(ge,                  2, Comparison,    Any,      Exact,   Cheap)    \
  X(lt,                  2, Comparison,    Any,      Exact,   Cheap)    \
  X(le,                  2, Comparison,    Any,      Exact,   Cheap)    \
  X(eq,                  2, Comparison,    Any,      Exact,   Cheap)    \
  X(ne,                  2, Comparison,    Any,      Exact,   Cheap)    \
  X(logical_and,         2, Logic,         Any,      Exact,   Cheap)    \
  X(logical_or,          2, Logic,         Any,      Exact,   Cheap)    \
  X(logical_xor,         2, Logic,         Any,      Exact,   Cheap)    \
  X(logical_not,         1, Logic,         Any,      Exact,   Cheap)    \
  X(add_relu,            2, AddActivation, Numeric,  Wraps,   Cheap)    \
  X(add_sigmoid,         2, AddActivation, Float,    Refused, Costly)   \
  X(add_tanh,            2, AddActivation, Float,    Refused, Costly)   \
  X(add_hardswish,       2, AddActivation, Float,    Refused, Cheap)    \
  X(neg,                 1, Unary,         Numeric,  Refused, Cheap)    \
  X(abs,                 1, Unary,         Numeric,  Refused, Cheap)    \
  X(reciprocal,          1, Unary,         Float,    Refused, Cheap)    \
  X(sqrt,                1, Unary,         Float,    Refused, Cheap)    \
  X(rsqrt,               1, Unary,         Float,    Refused, Costly)   \
  X(exp,                 1, Unary,         Float,    Refused, Costly)   \
  X(log,                 1, Unary,         Float,    Refused, Costly)   \
  X(sin,                 1, Unary,         Float,    Refused, Costly)   \
  X(cos,                 1, Unary,         Float,    Refused, Costly)   \
  X(asin,                1, Unary,         Float,    Refused, Costly)   \
  X(acos,                1, Unary,         Float,    Refused, Costly)   \
  X(erf,                 1, Unary,         Float,    Refused, Costly)   \
  X(ceil,                1, Unary,         Numeric,  Refused, Cheap)    \
  X(floor,               1, Unary,         Numeric,  Refused, Cheap)    \
  X(round,               1, Unary,         Numeric,  Refused, Cheap)    \
  X(relu,                1, Activation,    Numeric,  Refused, Cheap)    \
  X(sigmoid,             1, Activation,    Float,    Refused, Costly)   \
  X(tanh,                1, Activation,    Float,    Refused, Costly)   \
  X(silu,                1, Activation,    Float,    Refused, Costly)   \
  X(gelu,                1, Activation,    Float,    Refused, Costly)   \
  X(gelu_tanh,           1, Activation,    Float,    Refused, Costly)   \
  X(hardswish,           1, Activation,    Float,    Refused, Cheap)    \
  X(softplus,            1, Activation,    Float,    Refused, Costly)   \
  X(where,               3, Ternary,       Any,      Refused, Cheap)    \
  X(clamp,               3, Ternary,       Any,      Refused, Cheap)    \
  X(mul_add,             3, Ternary,       Any,      Wraps,   Cheap)    \
  X(cast,                1, Conversion,    Any,      Refused, Cheap)    \
  X(expm1,               1, Function,      Float,    Refused, Costly)   \
  X(log1p,               1, Function,      Float,    Refused, Costly)   \
  X(log2,                1, Function,      Float,    Refused, Costly)   \
  X(log10,               1, Function,      Float,    Refused, Costly)   \
  X(exp2,                1, Function,      Float,    Refused, Costly)   \
  X(tan,                 1, Function,      Float,    Refused, Costly)   \
  X(atan,                1, Function,      Float,    Refused, Costly)   \
  X(sinh,                1, Function,      Float,    Refused, Costly)   \
  X(cosh,                1, Function,      Float,    Refused, Costly)   \
  X(erfc,                1, Function,      Float,    Refused, Costly)   \
  X(erfinv,              1, Function,      Float,    Refused, Costly)   \
  X(sign,                1, Function,      Any,      Refused, Cheap)    \
  X(trunc,               1, Function,      Numeric,  Refused, Cheap)    \
  X(bitwise_and,         2, Bits,          Integral, Wraps,   Cheap)    \
  X(bitwise_or,          2, Bits,          Integral, Wraps,   Cheap)    \
  X(bitwise_xor,         2, Bits,          Integral, Wraps,   Cheap)    \
  X(bitwise_left_shift,  2, Bits,          Integer,  Wraps,   Cheap)    \
  X(bitwise_right_shift, 2, Bits,          Integer,  Wraps,   Cheap)

// Three statements of program text, and what back ends substitute: short forms of pow, exp and
// clamp, and the parts of quantization.
#define ELEMWISE_INTERNAL_OPS(X)                                        \
  X(copysign,            2, Internal,      Float,    Refused, Cheap)    \
  X(lgamma,              1, Internal,      Float,    Refused, Costly)   \
  X(digamma,             1, Internal,      Float,    Refused, Costly)   \
  X(square,              1, Internal,      Numeric,  Refused, Cheap)    \
  X(cube,                1, Internal,      Numeric,  Refused, Cheap)    \
  X(inverse_square,      1, Internal,      Float,    Refused, Cheap)    \
  X(root,                1, Internal,      Float,    Refused, Cheap)    \
  X(inverse_root,        1, Internal,      Float,    Refused, Cheap)    \
  X(exp_up_to_zero,      1, Internal,      Float,    Refused, Costly)   \
  X(bound,               3, Internal,      Float,    Refused, Cheap)    \
  X(product_even,        2, Internal,      Float,    Refused, Cheap)    \
  X(product_away,        2, Internal,      Float,    Refused, Cheap)

// Between float32 and the codes of minifloats.h.
#define ELEMWISE_CODING_OPS(X)                                          \
  X(encode_e4m3,         1, Coding,        Float,    Refused, Cheap)    \
  X(decode_e4m3,         1, Coding,        Float,    Refused, Cheap)    \
  X(encode_e5m2,         1, Coding,        Float,    Refused, Cheap)    \
  X(decode_e5m2,         1, Coding,        Float,    Refused, Cheap)    \
  X(encode_e8m0,         1, Coding,        Float,    Refused, Cheap)    \
  X(decode_e8m0,         1, Coding,        Float,    Refused, Cheap)    \
  X(encode_e2m1,         1, Coding,        Float,    Refused, Cheap)    \
  X(decode_e2m1,         1, Coding,        Float,    Refused, Cheap)

// Statements of program text that give their bool operand, and make the call fail where it is
// false. ir/failures.h has their messages.
#define ELEMWISE_CHECK_OPS(X)                                           \
  X(check_index,         1, Check,         Any,      Refused, Cheap)    \
  X(check_probability,   1, Check,         Any,      Refused, Cheap)    \
  X(check_conversion,    1, Check,         Any,      Refused, Cheap)    \
  X(check_not_nan,       1, Check,         Any,      Refused, Cheap)

// Steps on (value, scale, zero point) that have no single formula; see passes/quantization.h.
#define ELEMWISE_QUANTIZATION_OPS(X)                                    \
  X(dequantize,          3, Internal,      Float,    Refused, Cheap)    \
  X(quantize,            3, Internal,      Float,    Refused, Cheap)    \
  X(quantize_by,         3, Internal,      Float,    Refused, Cheap)

// Gives the bits of a float32 or a float64 as an integer of that size, or the reverse.
#define ELEMWISE_BITCAST_OP(X)                                          \
  X(bitcast,             1, Internal,      Numeric,  Refused, Cheap)

// Public ops that are a few steps of the others, and so have no formula and no kernels.
#define ELEMWISE_COMPOSITE_OPS(X)                                       \
  X(asinh,               1, Function,      Float,    Refused, Costly)   \
  X(acosh,               1, Function,      Float,    Refused, Costly)   \
  X(atanh,               1, Function,      Float,    Refused, Costly)   \
  X(logsigmoid,          1, Function,      Float,    Refused, Costly)   \
  X(mish,                1, Function,      Float,    Refused, Costly)   \
  X(elu,                 1, Function,      Float,    Refused, Costly)   \
  X(atan2,               2, Function,      Float,    Refused, Costly)   \
  X(logaddexp,           2, Function,      Float,    Refused, Costly)   \
  X(fmod,                2, Function,      Numeric,  Refused, Costly)   \
  X(isnan,               1, Test,          Any,      Exact,   Cheap)    \
  X(isinf,               1, Test,          Any,      Exact,   Cheap)    \
  X(isfinite,            1, Test,          Any,      Exact,   Cheap)    \
  X(bitwise_not,         1, Bits,          Integral, Wraps,   Cheap)

// Statements of program text that give one value for each row; see passes/rounds.h.
#define ELEMWISE_REDUCTION_OPS(X)                                       \
  X(sum,                 1, Reduction,     Any,      Refused, Cheap)    \
  X(amax,                1, Reduction,     Any,      Refused, Cheap)    \
  X(amin,                1, Reduction,     Any,      Refused, Cheap)    \
  X(pack,                1, Reduction,     Integer,  Refused, Cheap)
// clang-format on

#define ELEMWISE_FORMULA_OPS(X) \
  ELEMWISE_PUBLIC_OPS(X) ELEMWISE_INTERNAL_OPS(X) ELEMWISE_CODING_OPS(X) ELEMWISE_CHECK_OPS(X)
#define ELEMWISE_OPS(X)        \
  ELEMWISE_FORMULA_OPS(X)      \
  ELEMWISE_QUANTIZATION_OPS(X) \
  ELEMWISE_BITCAST_OP(X) ELEMWISE_COMPOSITE_OPS(X) ELEMWISE_REDUCTION_OPS(X)
