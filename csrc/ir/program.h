// What a call computes for each element: a straight-line program over broadcast operands.
#pragma once

#include <initializer_list>

#include "ir/number.h"
#include "ir/op.h"
#include "ir/quant_range.h"
#include "ir/small_vector.h"

namespace elemwise {

// A position in Program::nodes.
using NodeId = int;

struct Node {
  enum class Kind : uint8_t { kInput, kConstant, kStep };

  Kind kind;
  DType dtype;  // of the node's value

  // An input: its position among the loop's operands.
  int operand = 0;

  // A constant: an element of `dtype`.
  uint64_t element = 0;

  // A step converts its arguments to `type`, applies `op` and rounds the result to `dtype`. Only
  // comparisons have a half `type`: they round to it and then compare in float32.
  Op op{};
  DType type{};
  NodeId args[3]{};
  QuantRange range{};    // of a quantize step
  int32_t span = 0;      // of a reduction over parts of a row; see passes/rounds.h
  bool is_iota = false;  // of an input; see ir/iota.h

  bool is_step() const { return kind == Kind::kStep; }
  bool is_reduction() const { return is_step() && reduces(op); }
  int arity() const { return is_step() ? info(op).arity : 0; }
  Number number() const { return Number::load(&element, dtype); }
};

struct Program {
  SmallVector<Node> nodes;  // arguments come before their users
  // Distinct steps. Output i is operand i of the loop.
  SmallVector<NodeId> outputs;
  // A bit for each output that is summed along the dimensions where its operand is broadcast. The
  // CPU adds float32 terms to an operand that holds float64, and only one thread may run such a
  // job. CUDA adds in the compute type, and stores the sums in the output's dtype.
  uint32_t summed = 0;

  int step_count() const {
    return std::count_if(nodes.begin(), nodes.end(), [](const Node& x) { return x.is_step(); });
  }

  bool has_reductions() const {
    return std::any_of(nodes.begin(), nodes.end(), [](const Node& x) { return x.is_reduction(); });
  }

  bool has_iota() const {
    return std::any_of(nodes.begin(), nodes.end(), [](const Node& x) { return x.is_iota; });
  }

  bool has_spans() const {
    return std::any_of(nodes.begin(), nodes.end(), [](const Node& x) { return x.span != 0; });
  }

  NodeId input(int operand, DType dtype) { return append(Node::Kind::kInput, dtype, operand); }

  NodeId constant(const Number& value, DType dtype) {
    return append(Node::Kind::kConstant, dtype, 0, value.to_element(dtype));
  }

  NodeId step(Op op, DType type, DType dtype, std::initializer_list<NodeId> args) {
    const NodeId id = append(Node::Kind::kStep, dtype, 0, uint64_t{0}, op, type);
    NodeId* next = nodes[id].args;
    for (NodeId arg : args) *next++ = arg;
    return id;
  }

  // Takes a node of another program, or a node's first fields.
  template <class... Fields>
  NodeId append(const Fields&... fields) {
    nodes.emplace_back(fields...);
    return static_cast<NodeId>(nodes.size()) - 1;
  }
};

}  // namespace elemwise
