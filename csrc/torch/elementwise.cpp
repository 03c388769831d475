#include "torch/elementwise.h"

#include <algorithm>
#include <cmath>

#include "passes/composites.h"
#include "torch/promotion.h"

namespace elemwise {
namespace {

// The op, operands and types of the step that a call comes down to.
struct Step {
  Op op;
  c10::SmallVector<Operand, 3> operands;
  DType type{}, dtype{};
};

void drop_absent_bounds(const Call& call, Step& step) {
  const bool has_min = step.operands[1].is_present(), has_max = step.operands[2].is_present();
  ELEMWISE_CHECK(has_min || has_max, call, "at least one of min and max must not be None");
  if (has_min && has_max) return;
  step.op = has_min ? Op::maximum : Op::minimum;
  step.operands.erase(step.operands.begin() + (has_min ? 2 : 1));
}

// Integers compare by their exact values, so the type must hold those of 0-dim operands too.
void widen_comparison(Step& step) {
  Operand &x = step.operands[0], &y = step.operands[1];
  if (x.value.is_past_int64() != y.value.is_past_int64()) {
    // No int64 reaches it. Two such numbers wrap alike, which keeps their order.
    (x.value.is_past_int64() ? x : y).value = Number(HUGE_VAL);
    step.type = DType::kFloat64;
  }
  for (const Operand& operand : step.operands) {
    if (!operand.is_by_value()) {
      step.type = promote(step.type, operand.dtype);
    } else if (is_integer(step.type) && !operand.value.fits(step.type)) {
      step.type = DType::kInt64;
    }
  }
}

// Tensors of one dtype are tested as they are; a mix is converted to bool first.
void choose_logic_type(Step& step) {
  const Operand &x = step.operands.front(), &y = step.operands.back();
  const bool mixed = !x.is_by_value() && !y.is_by_value() && x.dtype != y.dtype;
  step.type = mixed ? DType::kBool : compute_type(x.is_by_value() ? y.dtype : x.dtype);
  for (Operand& operand : step.operands)
    operand.value = Number(operand.value.to_element(DType::kBool));
}

DType result_dtype(const Call& call, const Step& step) {
  if (step.op == Op::cast) return *call.dtype;
  const bool selects = step.op == Op::where;
  const DType condition = step.operands[0].dtype;
  ELEMWISE_CHECK(!selects || condition == DType::kBool || condition == DType::kUInt8, call,
                 "expected condition to be a boolean tensor, but it has dtype ",
                 name_of(condition));
  const DType common = common_dtype(call, step.operands.begin() + selects, step.operands.end());
  return info(step.op).domain == Domain::Float && !is_float(common) ? default_float_dtype(call)
                                                                    : common;
}

void choose_types(const Call& call, Step& step) {
  const Family family = info(step.op).family;
  if (family == Family::Logic) {
    step.dtype = DType::kBool;
    choose_logic_type(step);
  } else if (family == Family::Coding) {
    step.dtype = step.type = DType::kFloat32;
  } else if (family == Family::Check) {
    ELEMWISE_CHECK_AS(TypeError, step.operands[0].dtype == DType::kBool, call,
                      "condition must be bool");
    step.dtype = step.type = DType::kBool;
  } else if (step.op == Op::pack) {
    ELEMWISE_CHECK_AS(TypeError, is_integer(step.operands[0].dtype), call, "x must be an integer");
    step.dtype = step.type = DType::kUInt8;
  } else if (family == Family::Reduction) {
    step.dtype = result_dtype(call, step);
    step.dtype = is_float(step.dtype) ? step.dtype : DType::kInt64;
    step.type = compute_type(step.dtype);
  } else if (compares(step.op)) {
    step.type = result_dtype(call, step);
    step.dtype = DType::kBool;
    if (family == Family::Comparison && !is_float(step.type)) widen_comparison(step);
  } else {
    step.dtype = result_dtype(call, step);
    step.type = compute_type(step.dtype);
    ELEMWISE_CHECK_AS(NotImplementedError, accepts(step.op, step.type), call,
                      is_float(step.type)
                          ? "not defined for float operands; cast them to integers"
                          : "not defined for bool operands; cast them, or use the logical ops");
  }
}

// A number that wrapped might come back within the width.
void limit_shift(Step& step) {
  Operand& count = step.operands[1];
  const double value = count.value.to_double();
  if (count.is_number && count.is_by_value() && (value < 0 || value > 64))
    count.value = Number(int64_t{64});
}

void check_operand(const Call& call, const Step& step, const Operand& operand) {
  ELEMWISE_CHECK_AS(NotImplementedError, step.op != Op::sub || operand.dtype != DType::kBool, call,
                    operand.name,
                    " is bool, which cannot take part in a subtraction; cast it, or "
                    "use logical_xor or logical_not");
  if (!operand.is_number || !operand.is_by_value() || !is_integer(operand.dtype) ||
      !is_integer(step.type)) {
    return;
  }
  ELEMWISE_CHECK(
      step.op != Op::pow || &operand != &step.operands[1] || operand.value.to_double() >= 0, call,
      "Integers to negative integer powers are not allowed, and y is ", operand.value.to_string());
  ELEMWISE_CHECK(info(step.op).range != Range::Refused || operand.value.fits(step.type), call,
                 operand.name, " is ", operand.value.to_string(), ", which cannot be converted to ",
                 name_of(step.type), " without overflow");
}

// PyTorch keeps the numbers of these two ops out of its iterator.
bool counts_as_scalar_operand(const Call& call, const Operand& operand) {
  return !operand.is_number || (call.signature.op != Op::pow && call.signature.op != Op::clamp);
}

}  // namespace

NodeId build_elementwise(const Call& call, Builder& builder) {
  if (const Operand& x = call.operands[0]; call.signature.op == Op::bitcast)
    return builder.program.step(Op::bitcast, x.dtype, *call.dtype, {builder.node(x, x.dtype)});
  Step step{call.signature.op, {call.begin(), call.end()}};
  if (step.op == Op::clamp) drop_absent_bounds(call, step);
  choose_types(call, step);
  if (shifts(step.op)) limit_shift(step);

  NodeId args[3] = {}, *arg = args;
  if (step.op == Op::cast) builder.rule = StrideRule::kCopy;
  for (const Operand& operand : step.operands) {
    check_operand(call, step, operand);
    *arg++ = builder.node(operand, step.type);
    if (operand.is_by_value() && counts_as_scalar_operand(call, operand))
      builder.rule = StrideRule::kBesideScalar;
  }
  if (reduces(step.op) || has_kernel(step.op, compute_type(step.type)))
    return builder.program.step(step.op, step.type, step.dtype, {args[0], args[1], args[2]});
  const NodeId last = expand_composite(builder.program, step.op, step.type, args);
  builder.program.nodes[last].dtype = step.dtype;
  return last;
}

}  // namespace elemwise
