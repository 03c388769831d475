// Turns a program into calls of one instruction set's kernels.
#pragma once

#include <forward_list>

#include "cpu/chain.h"
#include "ir/loop.h"

namespace elemwise::cpu {

struct Instruction {
  Node::Kind kind;
  DType dtype;
  int operand = -1;      // of the loop: an input's source, or the output that a step writes
  uint64_t element = 0;  // of a constant
  Kernel kernel{};
  const char* kernel_name = nullptr;  // with `op`, for printed plans
  Op op = Op::cast;
  int arity = 0;
  int args[kMaxKernelInputs]{};  // earlier instructions
  Immediate immediate{};
  uint64_t varying_dims = 0;  // see passes/shapes.h
  int cost = 0;               // of its arithmetic; conversions and quantized kernels count as none
  bool is_summed = false;     // see Program::summed

  static Instruction call(const char* name, Kernel kernel, DType dtype, Op op = Op::cast) {
    return {Node::Kind::kStep, dtype, -1, 0, kernel, name, op};
  }

  void add(int argument) { args[arity++] = argument; }
  bool is_step() const { return kind == Node::Kind::kStep; }
  bool is_output() const { return is_step() && operand >= 0; }
};

struct Lowered {
  SmallVector<Instruction> instructions;
  std::forward_list<Chain> chains;  // instructions point to them

  Lowered() = default;
  Lowered(Lowered&&) = default;
};

// In cheap ops, roughly.
inline constexpr int kCostOfCostly = 6;
constexpr int cost_of(Op op) {
  return info(op).cost == Cost::Costly ? kCostOfCostly : op != Op::cast;
}

// Of the memory that `loop` points to, it reads only zero points.
Lowered lower(const Program& program, const Loop& loop, const KernelSet& kernels);

}  // namespace elemwise::cpu
