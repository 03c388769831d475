// Turns a program into calls of one instruction set's kernels, with every conversion explicit.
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
  int arity = 0;
  int args[kMaxKernelInputs]{};  // earlier instructions
  Immediate immediate{};
  int cost = 0;            // of its arithmetic; conversions and quantized kernels count as none
  bool is_summed = false;  // see Program::summed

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

// A bit for each dimension along which an operand is not broadcast.
inline uint64_t varying_dims(const Loop& loop, int operand) {
  uint64_t dims = 0;
  for (int dim = 0; dim < loop.rank; ++dim)
    dims |= uint64_t{loop.operands[operand].strides[dim] != 0} << dim;
  return dims;
}

// Of the memory that `loop` points to, it reads only zero points.
Lowered lower(const Program& program, const Loop& loop, const KernelSet& kernels);

}  // namespace elemwise::cpu
