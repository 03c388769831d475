#include "passes/prepare.h"

#include "passes/quantization.h"
#include "passes/short_forms.h"

namespace elemwise {

Program prepare(const Program& program, const Target& target) {
  Program prepared;
  Converter to(prepared, target);
  SmallVector<NodeId, 32> moved;
  for (Node node : program.nodes) {
    if (node.is_step()) node.op = short_form(program, node);
    for (int i = 0; i < node.arity(); ++i) node.args[i] = moved[node.args[i]];
    moved.push_back(!node.is_step()           ? prepared.append(node)
                    : node.op == Op::quantize ? expand_quantize(node, to)
                    : node.op == Op::dequantize
                        ? expand_dequantize(node, to)
                        : to.step(node.op, node.type, node.dtype, node.args));
  }
  for (NodeId output : program.outputs) prepared.outputs.push_back(moved[output]);
  prepared.summed = program.summed;
  return prepared;
}

}  // namespace elemwise
