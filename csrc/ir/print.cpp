#include "ir/print.h"

namespace elemwise {

std::ostream& operator<<(std::ostream& out, const Program& program) {
  for (size_t id = 0; id < program.nodes.size(); ++id) {
    const Node& node = program.nodes[id];
    out << "  n" << id << ": " << name_of(node.dtype) << " = ";
    if (node.kind == Node::Kind::kInput)
      out << (node.is_iota ? "iota, operand " : "operand ") << node.operand;
    if (node.kind == Node::Kind::kConstant) out << node.number().to_string();
    if (node.is_step()) out << info(node.op).name << " in " << name_of(node.type) << " of";
    for (int i = 0; i < node.arity(); ++i) out << " n" << node.args[i];
    if (node.span != 0) out << " in spans of " << node.span;
    out << "\n";
  }
  out << "  outputs";
  for (NodeId output : program.outputs) out << " n" << output;
  return out << "\n";
}

std::ostream& operator<<(std::ostream& out, const Loop& loop) {
  const auto print = [&](const int64_t* values) {
    for (int dim = loop.rank - 1; dim >= 0; --dim) out << " " << values[dim];
    out << "\n";
  };
  out << "  sizes";
  print(loop.sizes);
  for (int i = 0; i < loop.operand_count; ++i) {
    out << "  operand " << i << " has byte strides";
    print(loop.operands[i].strides);
  }
  return out;
}

}  // namespace elemwise
