#include "passes/shapes.h"

#include <stdexcept>

namespace elemwise {

std::vector<uint32_t> sources_of(const Script& script) {
  std::vector<uint32_t> sources;
  for (int i = 0; i < script.input_count; ++i) sources.push_back(1u << i);
  for (const Script::Statement& statement : script.statements) {
    uint32_t bits = 0;
    for (const Script::Argument& operand : statement.operands)
      bits |= operand.kind == Script::Argument::Kind::kValue ? sources[operand.value] : 0;
    if (statement.signature->kind == Signature::Kind::kUpdate) {
      const Script::Argument& last = statement.operands.back();
      if (last.kind != Script::Argument::Kind::kValue || sources[last.value] != bits)
        throw std::invalid_argument("the new value of an update must be computed from the old");
    }
    sources.push_back(bits);
  }
  return sources;
}

VaryingDims varying_dims(const Program& program, const Loop& loop) {
  VaryingDims varying(program.nodes.size());
  // An output is computed at every position, even if all that it reads was expanded.
  for (NodeId output : program.outputs) varying[output] = loop.all_dims();
  for (size_t id = 0; id < program.nodes.size(); ++id) {
    const Node& node = program.nodes[id];
    for (int i = 0; i < node.arity(); ++i) varying[id] |= varying[node.args[i]];
    if (node.kind == Node::Kind::kInput) varying[id] |= loop.varying_dims(node.operand);
  }
  return varying;
}

}  // namespace elemwise
