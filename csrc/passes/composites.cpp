#include "passes/composites.h"

#include <cmath>
#include <stdexcept>

namespace elemwise {
namespace {

constexpr double kLn2 = 0.6931471805599453, kPi = 3.141592653589793;

// A node of the program that is being written, or else a number.
struct Term {
  Program* program = nullptr;
  DType type{};  // that of the whole op, and so a half only where it compares
  NodeId id = 0;
  double number = 0;

  Term(Program& program, DType type, NodeId id) : program(&program), type(type), id(id) {}
  Term(double number) : number(number) {}
};

Term apply(Op op, std::initializer_list<Term> operands) {
  const Term& model =
      *std::find_if(operands.begin(), operands.end(), [](const Term& x) { return x.program; });
  Program& program = *model.program;
  const DType type = compares(op) ? model.type : compute_type(model.type);
  NodeId args[3] = {}, *arg = args;
  for (const Term& x : operands) {
    const Number value = is_float(type) ? Number(x.number) : Number(int64_t(x.number));
    *arg++ = x.program ? x.id : program.constant(value, type);
  }
  const DType dtype = gives_bool(op) ? DType::kBool : type;
  return {program, model.type, program.step(op, type, dtype, {args[0], args[1], args[2]})};
}

#define X(symbol, op) \
  Term operator symbol(Term x, Term y) { return apply(Op::op, {x, y}); }
X(+, add)
X(-, sub)
X(*, mul)
X(/, div)
X(>, gt)
X(<, lt)
X(==, eq)
X(!=, ne)
#undef X

#define X(op)                                   \
  template <class... Others>                    \
  Term op(Term x, Others... others) {           \
    return apply(Op::op, {x, Term(others)...}); \
  }
X(abs)
X(atan)
X(bitwise_xor)
X(clamp)
X(copysign)
X(exp)
X(expm1)
X(log1p)
X(maximum)
X(minimum)
X(mul_add)
X(neg)
X(remainder)
X(softplus)
X(sqrt)
X(where)
#undef X

// log(2a) where a is so large that its square could overflow, and elsewhere log1p(small).
Term log_of_inverse_hyperbolic(Term a, Term small) {
  const Term is_large = a > 0x1p60;
  return log1p(where(is_large, a, small)) + where(is_large, kLn2, 0);
}

Term asinh(Term x) {
  const Term a = abs(x), ratio = a / (sqrt(mul_add(a, a, 1)) + 1);
  return copysign(log_of_inverse_hyperbolic(a, mul_add(ratio, a, a)), x);
}

// With the magnitude, the root is NaN below -1 too.
Term acosh(Term x) {
  const Term t = x - 1;
  return log_of_inverse_hyperbolic(x, sqrt(abs(x + 1) * t) + t);
}

Term atanh(Term x) {
  const Term a = abs(x);
  return copysign(log1p(a / mul_add(a, -0.5, 0.5)) * 0.5, x);
}

// Two zeros and two infinities have no quotient.
Term atan2(Term y, Term x) {
  const Term rise = abs(y), run = abs(x);
  const Term angle = atan(where(rise == run, where(rise > 0, 1, 0), rise / run));
  return copysign(where(copysign(1, x) < 0, kPi - angle, angle), y);
}

Term fmod(Term x, Term y) {
  if (is_float(x.type)) return copysign(remainder(abs(x), abs(y)), x);
  const Term rest = remainder(x, y);
  if (min_of(x.type) == 0) return rest;
  return rest - where(x < 0, where(rest > 0, y, 0), where(rest < 0, y, 0));
}

Term logaddexp(Term x, Term y) {
  const Term high = maximum(x, y);
  return softplus(where(x == y, 0, minimum(x, y) - high)) + high;
}

// With e = e^x and d = e^2 + 2e + 2, tanh(softplus(x)) is 1 - 2 / d, and also e (1 - (e^2 + e) /
// d). Each side of 0 takes the form in which little cancels. Past 20 it is 1 in float64 too.
Term mish(Term x) {
  const Term e = exp(minimum(x, 20)), part = mul_add(e, e, e);
  return (1 - minimum(part, 2) / (part + e + 2)) * (maximum(x, -1000) * minimum(e, 1));
}

Term expanded(Op op, Term x, Term y) {
  const bool has_floats = is_float(x.type), has_bools = x.type == DType::kBool;
  switch (op) {
    case Op::asinh:
      return asinh(x);
    case Op::acosh:
      return acosh(x);
    case Op::atanh:
      return atanh(x);
    case Op::atan2:
      return atan2(x, y);
    case Op::fmod:
      return fmod(x, y);
    case Op::logaddexp:
      return logaddexp(x, y);
    case Op::logsigmoid:
      return neg(softplus(neg(x)));
    case Op::mish:
      return mish(x);
    case Op::elu:
      return where(x > 0, x, expm1(minimum(x, 0)));  // so that an exported gradient is finite
    case Op::isnan:
      return x != x;
    case Op::isinf:
      return has_floats ? abs(x) == HUGE_VAL : x != x;
    case Op::isfinite:
      return has_floats ? abs(x) < HUGE_VAL : x == x;
    case Op::bitwise_not:
      return has_bools ? apply(Op::logical_not, {x}) : bitwise_xor(x, -1);

    // These have kernels for other types.
    case Op::bitwise_and:
      return apply(Op::logical_and, {x, y});
    case Op::bitwise_or:
      return apply(Op::logical_or, {x, y});
    case Op::bitwise_xor:
      return apply(Op::logical_xor, {x, y});
    case Op::sign:
      return min_of(x.type) == 0 ? minimum(x, 1) : clamp(x, -1, 1);
    case Op::ceil:
    case Op::floor:
    case Op::round:
    case Op::trunc:
      return apply(Op::cast, {x});
    default:
      throw std::logic_error(std::string(info(op).name) + " has neither a kernel nor steps");
  }
}

}  // namespace

NodeId expand_composite(Program& program, Op op, DType type, const NodeId* args) {
  return expanded(op, {program, type, args[0]}, {program, type, args[1]}).id;
}

}  // namespace elemwise
