// Appends instructions, converting their arguments as the kernels require.
#pragma once

#include "cpu/lower.h"

namespace elemwise::cpu {

// A value is the position of the instruction that yields it.
class Emitter {
 public:
  Emitter(const KernelSet& kernels, Lowered& lowered) : kernels(kernels), lowered_(lowered) {}

  Instruction& at(int value) { return lowered_.instructions[value]; }
  bool is_constant(int value) { return at(value).kind == Node::Kind::kConstant; }
  Number number(int constant) { return Number::load(&at(constant).element, at(constant).dtype); }

  int input(int operand, DType dtype) { return append({Node::Kind::kInput, dtype, operand}); }
  int constant(uint64_t element, DType dtype) {
    return append({Node::Kind::kConstant, dtype, -1, element});
  }
  int constant(const Number& value, DType dtype) {
    return constant(value.to_element(dtype), dtype);
  }

  // Calls a kernel on arguments that it can load as they are.
  int call(Kernel kernel, DType dtype, const int* args, int arity);
  // Applies `op` to the raw bits of its arguments, read as `type`.
  int reinterpreted(Op op, DType type, DType dtype, std::initializer_list<int> args);
  // Does what a program's step does; arguments past the op's arity are ignored.
  int step(Op op, DType type, DType dtype, std::initializer_list<int> args);
  int convert(int value, DType to);
  int copy(int value);
  // `value` in a form that the kernels of a step of type `type` can load.
  int argument(int value, DType type);
  Chain& new_chain() { return lowered_.chains.emplace_front(); }

  const KernelSet& kernels;

 private:
  struct Conversion {
    int from;
    DType dtype;
    int to;
  };

  int append(const Instruction& instruction);

  Lowered& lowered_;
  SmallVector<Conversion> conversions_;
};

}  // namespace elemwise::cpu
