#include "cpu/lowering.h"
#include "passes/short_forms.h"

namespace elemwise::cpu {

void Lowering::bind_outputs() {
  const auto is_step = [](const Node& node) { return node.kind == Node::Kind::kStep; };
  if (std::count_if(program_.nodes.begin(), program_.nodes.end(), is_step) > 1) find_chains();
  for (size_t i = 0; i < program_.outputs.size(); ++i) {
    int value = value_of(program_.outputs[i]);
    if (!emit_.at(value).is_step() || emit_.at(value).is_output()) value = emit_.copy(value);
    emit_.at(value).operand = static_cast<int>(i);
    emit_.at(value).is_summed = program_.summed >> i & 1;
  }
}

int Lowering::value_of(NodeId id) {
  if (values_[id]) return *values_[id];
  const Node& node = program_.nodes[id];
  if (chain_ends_.size() != 0 && chain_ends_[id] == id) return values_[id].emplace(lower_chain(id));
  if (node.kind == Node::Kind::kStep) return values_[id].emplace(lower_step(node));
  return values_[id].emplace(node.kind == Node::Kind::kInput
                                 ? emit_.input(node.operand, node.dtype)
                                 : emit_.constant(node.element, node.dtype));
}

int Lowering::lower_step(const Node& node) {
  if (node.op == Op::dequantize) return lower_dequantize(node);
  if (node.op == Op::quantize) return lower_quantize(node);
  if (const auto result = as_sign_change(node)) return *result;
  const Op op = short_form(program_, node);
  int args[3] = {};
  for (int i = 0; i < info(op).arity; ++i) args[i] = value_of(node.args[i]);
  if (op == Op::cast) return emit_.convert(args[0], node.dtype);
  return emit_.step(op, node.type, node.dtype, {args[0], args[1], args[2]});
}

// The sign bit of a half can be changed without a round trip through float32.
std::optional<int> Lowering::as_sign_change(const Node& node) {
  if (!is_half(node.dtype) || program_.nodes[node.args[0]].dtype != node.dtype) return {};
  if (node.op != Op::neg && node.op != Op::abs) return {};
  const bool flips = node.op == Op::neg;
  return emit_.reinterpreted(
      flips ? Op::add : Op::mask_bits, DType::kInt16, node.dtype,
      {value_of(node.args[0]), emit_.constant(flips ? 0x8000 : 0x7fff, DType::kInt16)});
}

Lowered lower(const Program& program, const Loop& loop, const KernelSet& kernels) {
  Lowered lowered;
  Lowering(program, loop, kernels, lowered).bind_outputs();
  return lowered;
}

}  // namespace elemwise::cpu
