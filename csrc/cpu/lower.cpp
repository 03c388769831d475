#include "cpu/lowering.h"
#include "cpu/target.h"

namespace elemwise::cpu {

Lowering::Lowering(const Program& program, const Loop& loop, const KernelSet& kernels,
                   Lowered& lowered)
    : program_(prepare(program, CpuTarget(loop))),
      loop_(loop),
      kernels_(kernels),
      lowered_(lowered),
      varying_(varying_dims(program_, loop)),
      emitted_(program_.nodes.size()) {}

void Lowering::emit_outputs() {
  find_chains();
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
    int ready = 0;  // the count of arguments that are instructions already
    Instruction instruction;

    Pending(NodeId id = 0) : id(id) {}
  };
  const auto append = [&](NodeId id, const auto&... fields) {
    lowered_.instructions.emplace_back(fields...).varying_dims = varying_[id];
    emitted_[id] = static_cast<int>(lowered_.instructions.size());
  };
  const auto begin = [&](auto& stack, NodeId id) {
    select(id, stack.emplace_back(id).instruction);
  };
  SmallVector<Pending, 8> stack;
  if (emitted_[root] == 0) begin(stack, root);
  while (stack.size() != 0) {
    Pending& top = stack.end()[-1];
    if (top.ready == top.instruction.arity) {
      const Group* const group = group_of(top.id);
      append(group ? group->results[0] : top.id, top.instruction);
      for (int i = 1; group && i < group->result_count; ++i) {
        append(group->results[i], Node::Kind::kStep, program_.nodes[group->results[i]].dtype);
        lowered_.instructions.end()[-1].nth_result = i;
      }
      stack.pop_back();
      continue;
    }
    const NodeId next = top.instruction.args[top.ready];
    if (const Node& node = program_.nodes[next]; emitted_[next] == 0) {
      if (node.is_step()) {
        begin(stack, next);
        continue;
      }
      const int operand = node.kind == Node::Kind::kInput ? node.operand : -1;
      append(next, node.kind, node.dtype, operand, node.element);
      lowered_.instructions.end()[-1].is_iota = node.is_iota;
    }
    top.instruction.args[top.ready++] = emitted_[next] - 1;
  }
  return emitted_[root] - 1;
}

NodeId Lowering::constant(int64_t value, DType dtype) {
  varying_.push_back(0);
  emitted_.push_back(0);
  return program_.constant(Number(value), dtype);
}

void Lowering::select(NodeId id, Instruction& call) {
  const Node& node = program_.nodes[id];
  call.dtype = node.dtype;
  if (const Group* group = group_of(id)) return select_chain(*group, call);
  if (node.op == Op::quantize_by) return select_quantized(id, call);

  const auto map = [&](const char* name, Op op, DType type) {
    call.use(name, kernels_.map[int(op)][int(type)], op);
  };
  // As in isinf of integers, which need not be read.
  if ((node.op == Op::eq || node.op == Op::ne) && !is_float(node.type) &&
      node.args[0] == node.args[1]) {
    map("fill", Op::cast, DType::kBool);
    return call.add(constant(node.op == Op::eq, DType::kBool));
  }
  for (int i = 0; i < node.arity(); ++i) call.add(node.args[i]);
  const DType from = program_.nodes[node.args[0]].dtype;
  if (is_half(from) && from == node.dtype && (node.op == Op::neg || node.op == Op::abs)) {
    // The sign bit of a half can be changed without a round trip through float32.
    map("sign bit", node.op == Op::neg ? Op::add : Op::bitwise_and, DType::kInt16);
    call.add(constant(node.op == Op::neg ? 0x8000 : 0x7fff, DType::kInt16));
  } else if (chooses_halves(program_, node)) {
    map("raw", Op::where, DType::kInt16);
    for (int i : {1, 2}) {
      const Node& value = program_.nodes[call.args[i]];
      if (value.kind != Node::Kind::kConstant) continue;
      call.args[i] = constant(int16_t(value.number().to_element(call.dtype)), DType::kInt16);
    }
  } else if (node.op == Op::dequantize) {
    call.use("dequantize", kernels_.dequantize);
  } else if (node.op == Op::cast && from == node.dtype) {
    map("copy", Op::cast, raw_type(from));
  } else if (node.op == Op::cast && (node.type != DType::kFloat32 || !loads_as_float32(from))) {
    call.use("convert", kernels_.convert[int(from)][int(node.dtype)]);
  } else {
    map("map", node.op, compute_type(node.type));
    call.cost = cost_of(node.op);
  }
}

// One kernel dequantizes, applies one of a few ops, and quantizes.
void Lowering::select_quantized(NodeId quantize, Instruction& call) {
  const Node step = program_.nodes[quantize];
  const auto [real, inverse_scale, zero_point] = step.args;
  const Node source = program_.nodes[real];
  const auto is_float32 = [&](NodeId id) { return program_.nodes[id].dtype == DType::kFloat32; };
  const bool absorbs = source.is_step() && source.op != Op::cast && !group_of(real) &&
                       kernels_.quantized[int(source.op)].run != nullptr &&
                       std::all_of(source.args, source.args + source.arity(), is_float32);
  const Op op = absorbs ? source.op : Op::cast;
  call.use("quantized", kernels_.quantized[int(op)], op);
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
}

Lowered lower(const Program& program, const Loop& loop, const KernelSet& kernels) {
  Lowered lowered;
  Lowering(program, loop, kernels, lowered).emit_outputs();
  return lowered;
}

Lowered LoweringCache::lower(const Program& program, const Loop& loop, const KernelSet& kernels) {
  decltype(Entry::key) key;
  key.push_back(reinterpret_cast<uintptr_t>(&kernels));
  key.push_back(loop.rank);
  for (int i = 0; i < loop.operand_count; ++i) key.push_back(loop.varying_dims(i));
  auto found = std::find_if(entries_.begin(), entries_.end(), [&](const Entry& entry) {
    return std::equal(key.begin(), key.end(), entry.key.begin(), entry.key.end());
  });
  if (found == entries_.end()) {
    entries_.push_front({key, cpu::lower(program, loop, kernels)});
    found = entries_.begin();
  }
  Lowered copy;
  copy.instructions = found->lowered.instructions;
  return copy;
}

}  // namespace elemwise::cpu
