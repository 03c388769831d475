#include "passes/prepare.h"

#include "passes/quantization.h"
#include "passes/short_forms.h"

namespace elemwise {

Program prepare(const Program& program, const Target& target) {
  Program prepared;
  Converter to(prepared, target);
  SmallVector<NodeId, 32> moved;
  for (Node node : program.nodes) {
    node.dtype = uncoded(node.dtype);
    node.type = uncoded(node.type);
    NodeId args[3] = {};
    for (int i = 0; i < node.arity(); ++i) args[i] = moved[node.args[i]];
    moved.push_back(!node.is_step()           ? prepared.append(node)
                    : node.op == Op::quantize ? expand_quantize(node, args, to)
                    : node.op == Op::dequantize
                        ? expand_dequantize(node, args, to)
                        : to.step(short_form(program, node), node.type, node.dtype, args));
    prepared.nodes[moved.end()[-1]].span = node.span;
  }
  for (NodeId output : program.outputs) prepared.outputs.push_back(moved[output]);
  prepared.summed = program.summed;
  return prepared;
}

}  // namespace elemwise
