// Turns a program into calls of one instruction set's kernels, with every conversion explicit.
#pragma once

#include "cpu/kernels.h"
#include "plan/loop.h"

namespace elemwise::cpu {

struct Instruction {
  Node::Kind kind;
  DType dtype;
  int operand = -1;      // of the loop: an input's source, or the output that a step writes
  uint64_t element = 0;  // of a constant
  Kernel kernel{};
  int arity = 0;
  int args[kMaxKernelInputs]{};  // earlier instructions
  Immediate immediate{};

  bool is_step() const { return kind == Node::Kind::kStep; }
  bool is_output() const { return is_step() && operand >= 0; }
};

struct Lowered {
  SmallVector<Instruction> instructions;
  bool costly = false;
};

// Reads the zero points that `loop` points to, and nothing else of it.
Lowered lower(const Program& program, const Loop& loop, const KernelSet& kernels);

}  // namespace elemwise::cpu
