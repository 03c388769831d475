// Cheaper ops that give the same bits as a step.
#pragma once

#include <cmath>

#include "ir/program.h"

namespace elemwise {

// Whether a node is a value less the largest of its row, in `type`, as in softmax.
inline bool is_below_largest(const Program& program, NodeId id, DType type) {
  const auto is = [&](const Node& node, Op op) {
    return node.is_step() && node.op == op && node.type == type && node.dtype == type;
  };
  const Node& node = program.nodes[id];
  if (!is(node, Op::sub)) return false;
  const Node& largest = program.nodes[node.args[1]];
  return is(largest, Op::amax) && largest.args[0] == node.args[0];
}

// The op to run for `step`, on as many of its first arguments as that op takes.
inline Op short_form(const Program& program, const Node& step) {
  // NaN, which has no short form, also stands for an argument that is not constant.
  const auto constant = [&](int arg) -> double {
    const Node& node = program.nodes[step.args[arg]];
    if (node.kind != Node::Kind::kConstant || node.dtype != step.type) return NAN;
    return node.number().to_double();
  };
  if (step.op == Op::clamp && is_float(step.type)) {
    const auto is_plain = [](double x) { return x == 0 ? !std::signbit(x) : x == x; };
    return is_plain(constant(1)) && is_plain(constant(2)) ? Op::bound : step.op;
  }
  if (step.op == Op::exp && is_below_largest(program, step.args[0], step.type))
    return Op::exp_up_to_zero;
  if (step.op != Op::pow) return step.op;
  const double exponent = constant(1);
  if (exponent == 1) return Op::cast;
  if (exponent == 2) return Op::square;
  if (exponent == 3) return Op::cube;
  if (!is_float(step.type)) return step.op;
  if (exponent == -1) return Op::reciprocal;
  if (exponent == -2) return Op::inverse_square;
  if (exponent == 0.5) return Op::root;
  return exponent == -0.5 ? Op::inverse_root : step.op;
}

}  // namespace elemwise
