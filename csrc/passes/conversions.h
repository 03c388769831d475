// Appends steps to a program, each after the conversions that its kernel does not do itself.
#pragma once

#include <array>

#include "passes/prepare.h"

namespace elemwise {

class Converter {
 public:
  Converter(Program& program, const Target& target) : program(program), target(target) {}

  // Arguments past the op's arity are ignored.
  NodeId step(Op op, DType type, DType dtype, const NodeId (&args)[3]);
  // `value` in a form that the kernel of `op` takes as a `type`.
  NodeId argument(Op op, NodeId value, DType type);

  Program& program;
  const Target& target;

 private:
  NodeId convert(NodeId value, DType to);
  NodeId cast(NodeId value, DType to);

  SmallVector<std::array<NodeId, 2>> converted_;  // a value, and a conversion of it
};

}  // namespace elemwise
