// The op table as an enum and as data.
#pragma once

#include "ir/dtype.h"
#include "math/op_table.h"

namespace elemwise {

enum class Op : uint8_t {
#define X(name, ...) name,
  ELEMWISE_OPS(X)
#undef X
};

enum class Family : uint8_t {
  Arithmetic,
  Comparison,  // gives bool, after rounding both sides to their common dtype
  Logic,       // gives bool, from whether each operand is zero in its own dtype
  AddActivation,
  Unary,
  Activation,
  Ternary,
  Conversion,
  Internal,
};
enum class Domain : uint8_t { Any, Numeric, Float };
enum class Range : uint8_t { Wraps, Exact, Refused };
enum class Cost : uint8_t { Cheap, Costly };

struct OpInfo {
  const char* name;
  int arity;
  Family family;
  Domain domain;
  Range range;
  Cost cost;
};

inline constexpr OpInfo kOps[] = {
#define X(name, arity, family, domain, range, cost) \
  {#name, arity, Family::family, Domain::domain, Range::range, Cost::cost},
    ELEMWISE_OPS(X)
#undef X
};
inline constexpr int kOpCount = sizeof(kOps) / sizeof(kOps[0]);

constexpr const OpInfo& info(Op op) { return kOps[static_cast<int>(op)]; }

constexpr bool has_formula(Op op) { return op < Op::dequantize; }

constexpr bool gives_bool(Op op) {
  return info(op).family == Family::Comparison || info(op).family == Family::Logic;
}

constexpr bool divides_integers(Op op) { return op == Op::floor_divide || op == Op::remainder; }

// Whether `op` is defined in the compute type `type`.
constexpr bool accepts(Op op, DType type) {
  if (info(op).domain == Domain::Float) return is_float(type);
  return info(op).domain == Domain::Any || type != DType::kBool;
}

}  // namespace elemwise
