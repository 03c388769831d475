#include "cpu/lowering.h"
#include "cpu/target.h"

namespace elemwise::cpu {

Lowering::Lowering(const Program& program, const Loop& loop, const KernelSet& kernels,
                   Lowered& lowered)
    : program_(prepare(program, CpuTarget(loop))),
      kernels_(kernels),
      lowered_(lowered),
      varying_(varying_dims(program_, loop)),
      emitted_(program_.nodes.size()) {}

void Lowering::emit_outputs() {
  if (program_.step_count() > 1) find_chains();
  for (size_t i = 0; i < program_.outputs.size(); ++i) {
    const int position = emit(program_.outputs[i]);
    lowered_.instructions[position].operand = static_cast<int>(i);
    lowered_.instructions[position].is_summed = program_.summed >> i & 1;
  }
}

// A node is emitted when first asked for, so one that its user's kernel absorbs never is. This
// keeps its own stack, because a long program would overflow that of a small thread.
int Lowering::emit(NodeId root) {
  struct Pending {
    NodeId id;
    int ready;  // the count of arguments that are instructions already
    Instruction instruction;
  };
  SmallVector<Pending, 8> stack;
  if (emitted_[root] == 0) stack.push_back({root, 0, select(root)});
  while (stack.size() != 0) {
    Pending& top = stack.end()[-1];
    if (top.ready == top.instruction.arity) {
      top.instruction.varying_dims = varying_[top.id];
      lowered_.instructions.push_back(top.instruction);
      emitted_[top.id] = static_cast<int>(lowered_.instructions.size());
      stack.pop_back();
    } else if (const NodeId next = top.instruction.args[top.ready]; emitted_[next] == 0) {
      stack.push_back({next, 0, select(next)});
    } else {
      top.instruction.args[top.ready++] = emitted_[next] - 1;
    }
  }
  return emitted_[root] - 1;
}

NodeId Lowering::constant(int64_t value, DType dtype) {
  varying_.push_back(0);
  emitted_.push_back(0);
  return program_.constant(Number(value), dtype);
}

Instruction Lowering::select(NodeId id) {
  const Node node = program_.nodes[id];
  if (node.kind == Node::Kind::kInput) return {node.kind, node.dtype, node.operand};
  if (node.kind == Node::Kind::kConstant) return {node.kind, node.dtype, -1, node.element};
  if (ends_chain(id)) return select_chain(id);
  if (node.op == Op::quantize_by) return select_quantized(node);

  const auto map = [&](const char* name, Op op, DType type) {
    return Instruction::call(name, kernels_.map[int(op)][int(type)], node.dtype, op);
  };
  const DType from = program_.nodes[node.args[0]].dtype;
  Instruction call = map("map", node.op, compute_type(node.type));
  if (is_half(from) && from == node.dtype && (node.op == Op::neg || node.op == Op::abs)) {
    // The sign bit of a half can be changed without a round trip through float32.
    call = map("sign bit", node.op == Op::neg ? Op::add : Op::mask_bits, DType::kInt16);
    call.add(node.args[0]);
    call.add(constant(node.op == Op::neg ? 0x8000 : 0x7fff, DType::kInt16));
    return call;
  }
  if (node.op == Op::dequantize) {
    call = Instruction::call("dequantize", kernels_.dequantize, node.dtype);
  } else if (node.op != Op::cast) {
    call.cost = cost_of(node.op);
  } else if (from == node.dtype) {
    call = map("copy", Op::cast, raw_type(from));
  } else if (node.type != DType::kFloat32 || !loads_as_float32(from)) {
    call = Instruction::call("convert", kernels_.convert[int(from)][int(node.dtype)], node.dtype);
  }
  for (int i = 0; i < node.arity(); ++i) call.add(node.args[i]);
  return call;
}

// One kernel dequantizes, applies one of a few ops, and quantizes.
Instruction Lowering::select_quantized(const Node& step) {
  const auto [real, inverse_scale, zero_point] = step.args;
  const Node source = program_.nodes[real];
  const auto is_float32 = [&](NodeId id) { return program_.nodes[id].dtype == DType::kFloat32; };
  const bool absorbs = source.is_step() && source.op != Op::cast && !ends_chain(real) &&
                       kernels_.quantized[int(source.op)].run != nullptr &&
                       std::all_of(source.args, source.args + source.arity(), is_float32);
  const Op op = absorbs ? source.op : Op::cast;
  Instruction call = Instruction::call("quantized", kernels_.quantized[int(op)], step.dtype, op);
  for (int i = 0; i < info(op).arity; ++i) {
    const NodeId id = absorbs ? source.args[i] : real;
    if (program_.nodes[id].is_step() && program_.nodes[id].op == Op::dequantize) {
      for (NodeId arg : program_.nodes[id].args) call.add(arg);
    } else {
      for (NodeId arg : {id, constant(1, DType::kFloat32), constant(0, DType::kInt32)})
        call.add(arg);
    }
  }
  call.add(inverse_scale);
  call.add(zero_point);
  call.immediate.range = step.range;
  return call;
}

Lowered lower(const Program& program, const Loop& loop, const KernelSet& kernels) {
  Lowered lowered;
  Lowering(program, loop, kernels, lowered).emit_outputs();
  return lowered;
}

}  // namespace elemwise::cpu
