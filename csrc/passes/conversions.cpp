#include "passes/conversions.h"

namespace elemwise {

NodeId Converter::step(Op op, DType type, DType dtype, const NodeId (&args)[3]) {
  if (op == Op::cast) return cast(args[0], dtype);
  NodeId ready[3] = {};
  for (int i = 0; i < info(op).arity; ++i) ready[i] = argument(op, args[i], type);
  return program.step(op, type, dtype, {ready[0], ready[1], ready[2]});
}

NodeId Converter::argument(Op op, NodeId value, DType type) {
  const Node& node = program.nodes[value];
  if (node.dtype == type && !is_half(type)) return value;
  if (node.kind == Node::Kind::kConstant) return convert(convert(value, type), compute_type(type));
  return node.dtype == type || target.loads(op, node.dtype, type) ? value : convert(value, type);
}

NodeId Converter::convert(NodeId value, DType to) {
  const Node& node = program.nodes[value];
  if (node.dtype == to) return value;
  if (node.kind == Node::Kind::kConstant) return program.constant(node.number(), to);
  for (const auto [from, result] : converted_) {
    if (from == value && program.nodes[result].dtype == to) return result;
  }
  const NodeId result = cast(value, to);
  converted_.push_back({value, result});
  return result;
}

// A back end that cannot load the value still converts directly between the native number types.
NodeId Converter::cast(NodeId value, DType to) {
  const DType from = program.nodes[value].dtype, type = compute_type(to);
  if (program.nodes[value].kind == Node::Kind::kConstant) {
    value = convert(value, type);
  } else if (from != to && !target.loads(Op::cast, from, type)) {
    if (to == DType::kBool)
      return step(Op::ne, compute_type(from), to,
                  {value, program.constant({}, compute_type(from))});
    if (is_half(from) || is_half(to)) value = convert(value, DType::kFloat32);
  }
  return program.step(Op::cast, type, to, {value});
}

}  // namespace elemwise
