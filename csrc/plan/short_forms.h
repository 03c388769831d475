// Cheaper ops that give the same bits as a step.
#pragma once

#include "plan/program.h"

namespace elemwise {

// The op to run for `step`, on as many of its first arguments as that op takes.
inline Op short_form(const Program& program, const Node& step) {
  if (step.op != Op::pow) return step.op;
  const Node& exponent = program.nodes[step.args[1]];
  if (exponent.kind != Node::Kind::kConstant || exponent.dtype != step.type) return step.op;
  const double value = Number::load(&exponent.element, exponent.dtype).to_double();
  if (value == 1) return Op::cast;
  if (value == 2) return Op::square;
  if (value == 3) return Op::cube;
  if (!is_float(step.type)) return step.op;
  if (value == -1) return Op::reciprocal;
  if (value == -2) return Op::inverse_square;
  if (value == 0.5) return Op::root;
  return value == -0.5 ? Op::inverse_root : step.op;
}

}  // namespace elemwise
