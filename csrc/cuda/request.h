// A launch before its kernel is chosen: operands in the order that the body wants them.
#pragma once

#include <ostream>

#include "ir/loop.h"
#include "ir/program.h"
#include "ir/triangle.h"

namespace elemwise::cuda {

struct Context {
  void* stream;
  std::ostream* plan = nullptr;  // where the chosen kernel is printed
  bool always_wide = false;      // 64-bit indices at any size, for tests
};

struct Argument {
  const Strided* tensor;  // null for a constant
  DType dtype;
  uint64_t constant;
  bool is_iota = false;

  bool has_size(int size) const { return tensor == nullptr || size_of(dtype) == size; }
};

struct Request {
  const Loop& loop;
  const Context& context;
  SmallVector<Argument> arguments;  // the outputs first
  bool fixed_dims = false;          // the body gives dimensions 0 and 1 a meaning
  int outputs = 1;

  // Appends an input node, or a constant node converted to `type`.
  void add(const Node& node, DType type) {
    if (node.kind == Node::Kind::kInput)
      return arguments.push_back({&loop.operands[node.operand], node.dtype, 0});
    add_constant(node.number(), type);
  }

  void add_constant(const Number& value, DType type) {
    arguments.push_back({nullptr, type, value.to_element(type)});
  }
};

void run(const Program& program, const Loop& loop, const Context& context);
void run(const Triangle& triangle, const Context& context);

// The parts of the first, each with the kernels that it needs. `T` is the compute type.
template <class T>
void run_step(const Request& request, Op op, DType type);
void run_cast(const Request& request);
// False, with nothing done, unless the program is that of one quantized op.
bool try_quantized(const Program& program, const Loop& loop, const Context& context);
void run_fused(const Program& program, const Loop& loop, const Context& context);
void run_rows(const Program& program, const Loop& loop, const Context& context);

}  // namespace elemwise::cuda
