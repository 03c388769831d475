#include "passes/extract.h"

namespace elemwise {

Program extract(const Program& whole, const SmallVector<NodeId>& outputs) {
  const auto count = static_cast<NodeId>(whole.nodes.size());
  SmallVector<int, 64> uses(count), moved(count);
  for (NodeId output : outputs) ++uses[output];
  for (NodeId id = count - 1; id >= 0; --id) {
    const Node& node = whole.nodes[id];
    for (int i = 0; uses[id] != 0 && i < node.arity(); ++i) ++uses[node.args[i]];
  }
  const auto only_rounds = [&](const Node& node) {
    if (!node.is_step() || node.op != Op::cast || !is_half(node.dtype)) return false;
    const Node& source = whole.nodes[node.args[0]];
    return source.is_step() && !source.is_reduction() && source.op != Op::bitcast &&
           source.dtype == DType::kFloat32 && uses[node.args[0]] == 1;
  };

  Program part;
  for (NodeId id = 0; id < count; ++id) {
    if (uses[id] == 0) continue;
    const Node& node = whole.nodes[id];
    if (only_rounds(node)) {
      part.nodes[moved[id] = moved[node.args[0]]].dtype = node.dtype;
      continue;
    }
    moved[id] = part.append(node);
    for (int i = 0; i < node.arity(); ++i) part.nodes[moved[id]].args[i] = moved[node.args[i]];
  }
  for (NodeId output : outputs) part.outputs.push_back(moved[output]);
  return part;
}

}  // namespace elemwise
