// Turns a program into calls of one instruction set's kernels.
#pragma once

#include <forward_list>
#include <memory>

#include "cpu/kernels.h"
#include "ir/loop.h"
#include "ir/program.h"

namespace elemwise::cpu {

struct Instruction {
  static constexpr int kMostArgs = kMaxOperands;

  Node::Kind kind;
  DType dtype;
  Op op = Op::cast;        // with `kernel_name`, for printed plans
  bool is_summed = false;  // see Program::summed
  bool is_iota = false;
  int operand;                // of the loop: an input's source, or the output that a step writes
  uint64_t element;           // of a constant
  uint64_t varying_dims = 0;  // see passes/shapes.h
  Kernel kernel{};
  int arity = 0;
  int cost = 0;  // of its arithmetic; conversions and quantized kernels count as none
  const char* kernel_name = nullptr;
  Immediate immediate{};
  // A generated kernel runs in place of `kernel`. The instruction stands for its first result, and
  // is followed by one with no kernel or arguments for each of the others.
  bool is_generated = false;
  int nth_result = 0;
  int args[kMostArgs];  // earlier instructions

  // Not an aggregate: clearing all of one takes a noticeable part of a small call.
  Instruction(Node::Kind kind = Node::Kind::kStep, DType dtype = {}, int operand = -1,
              uint64_t element = 0)
      : kind(kind), dtype(dtype), operand(operand), element(element) {}

  void use(const char* name, Kernel chosen, Op of = Op::cast) {
    kernel_name = name;
    kernel = chosen;
    op = of;
  }
  void add(int argument) { args[arity++] = argument; }
  bool is_step() const { return kind == Node::Kind::kStep; }
  bool is_output() const { return is_step() && operand >= 0; }
};

struct Lowered {
  SmallVector<Instruction> instructions;
  // The program of the generated instruction, if any. Its operands are the results and then the
  // args.
  std::shared_ptr<const Program> generated;
};

// In cheap ops, roughly.
inline constexpr int kCostOfCostly = 6;
constexpr int cost_of(Op op) {
  return info(op).cost == Cost::Costly ? kCostOfCostly : op != Op::cast;
}

inline int cost_of(const Program& program) {
  int cost = 0;
  for (const Node& node : program.nodes) cost += node.is_step() ? cost_of(node.op) : 0;
  return cost;
}

// Of the memory that `loop` points to, it reads only zero points.
Lowered lower(const Program& program, const Loop& loop, const Engine& engine);

// Keeps the lowerings of one program that has no quantized steps.
// These depend only on the dimensions along which each operand varies, and not on sizes.
class LoweringCache {
 public:
  Lowered lower(const Program& program, const Loop& loop, const Engine& engine);

 private:
  struct Entry {
    SmallVector<uint64_t, kMaxOperands + 2> key;
    Lowered lowered;
  };

  std::forward_list<Entry> entries_;
};

}  // namespace elemwise::cpu
