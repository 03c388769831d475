#include "cpu/lower.h"

#include "cpu/target.h"
#include "passes/shapes.h"

namespace elemwise::cpu {
namespace {

// Says whether a step is a `where` by bools, between halves of its own dtype or constants.
bool chooses_halves(const Program& program, const Node& node) {
  const auto is_half_or_constant = [&](NodeId id) {
    return program.nodes[id].dtype == node.dtype || program.nodes[id].kind == Node::Kind::kConstant;
  };
  return node.op == Op::where && is_half(node.dtype) &&
         program.nodes[node.args[0]].dtype == DType::kBool &&
         std::all_of(node.args + 1, node.args + 3, is_half_or_constant);
}

class Lowering {
 public:
  Lowering(const Program& program, const Loop& loop, const Engine& engine, Lowered& lowered)
      : program_(engine.generates ? prepare(program, GeneratedTarget())
                                  : prepare(program, CpuTarget(loop))),
        loop_(loop),
        kernels_(engine.kernels),
        lowered_(lowered),
        varying_(varying_dims(program_, loop)),
        emitted_(program_.nodes.size()) {}

  void emit_generated();
  void emit_outputs();

 private:
  int emit(NodeId root);
  void append_leaf(NodeId id);

  // Each of these chooses a kernel. The instruction's arguments are still nodes.
  void select(NodeId id, Instruction& call);
  void select_quantized(NodeId quantize, Instruction& call);

  NodeId constant(int64_t value, DType dtype);

  template <class... Fields>
  Instruction& append(NodeId id, const Fields&... fields) {
    Instruction& instruction = lowered_.instructions.emplace_back(fields...);
    instruction.varying_dims = varying_[id];
    emitted_[id] = static_cast<int>(lowered_.instructions.size());
    return instruction;
  }

  Program program_;
  const Loop& loop_;
  const KernelSet& kernels_;
  Lowered& lowered_;
  // By node.
  VaryingDims varying_;
  SmallVector<int, 32> emitted_;  // its instruction plus one, or 0
};

// One instruction has all the steps that vary along every dimension. The others keep their
// precompiled kernels, whose results serve tile after tile.
void Lowering::emit_generated() {
  const auto count = NodeId(program_.nodes.size());
  const auto is_member = [&](NodeId id) {
    const Node& node = program_.nodes[id];
    return node.kind == Node::Kind::kConstant ||
           (node.is_step() && varying_[id] == loop_.all_dims());
  };
  SmallVector<bool, 128> is_needed(count);
  for (NodeId id : program_.outputs) is_needed[id] = true;
  for (NodeId id = count - 1; id >= 0; --id) {
    for (int i = 0; is_needed[id] && is_member(id) && i < program_.nodes[id].arity(); ++i)
      is_needed[program_.nodes[id].args[i]] = true;
  }
  const auto part = std::make_shared<Program>();
  SmallVector<NodeId, 128> moved(count);
  Instruction call;
  for (NodeId id = 0; id < count; ++id) {
    const Node& node = program_.nodes[id];
    if (!is_needed[id]) continue;
    if (is_member(id)) {
      moved[id] = part->append(node);
      for (int i = 0; i < node.arity(); ++i) part->nodes[moved[id]].args[i] = moved[node.args[i]];
      continue;
    }
    if (call.arity == Instruction::kMostArgs) return;
    moved[id] = part->input(program_.outputs.size() + call.arity, node.dtype);
    call.add(id);
  }
  // A precompiled copy can gather straight into its output.
  const Node& first = program_.nodes[program_.outputs[0]];
  if (part->nodes.size() == 2 && first.op == Op::cast &&
      program_.nodes[first.args[0]].dtype == first.dtype)
    return;
  for (int i = 0; i < call.arity; ++i) call.args[i] = emit(call.args[i]);
  call.use("generated", {nullptr, kernels_.generated.vector_bytes / 2});
  call.is_generated = true;
  call.cost = cost_of(*part);
  for (NodeId id : program_.outputs) {
    Instruction& result = append(id, part->outputs.size() == 0 ? call : Instruction());
    result.dtype = program_.nodes[id].dtype;
    result.nth_result = part->outputs.size();
    part->outputs.push_back(moved[id]);
  }
  lowered_.generated = part;
}

void Lowering::emit_outputs() {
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
  const auto begin = [&](auto& stack, NodeId id) {
    select(id, stack.emplace_back(id).instruction);
  };
  SmallVector<Pending, 8> stack;
  if (emitted_[root] == 0) program_.nodes[root].is_step() ? begin(stack, root) : append_leaf(root);
  while (stack.size() != 0) {
    Pending& top = stack.end()[-1];
    if (top.ready == top.instruction.arity) {
      append(top.id, top.instruction);
      stack.pop_back();
      continue;
    }
    const NodeId next = top.instruction.args[top.ready];
    if (emitted_[next] == 0) {
      if (program_.nodes[next].is_step()) {
        begin(stack, next);
        continue;
      }
      append_leaf(next);
    }
    top.instruction.args[top.ready++] = emitted_[next] - 1;
  }
  return emitted_[root] - 1;
}

void Lowering::append_leaf(NodeId id) {
  const Node& node = program_.nodes[id];
  const int operand = node.kind == Node::Kind::kInput ? node.operand : -1;
  append(id, node.kind, node.dtype, operand, node.element).is_iota = node.is_iota;
}

NodeId Lowering::constant(int64_t value, DType dtype) {
  varying_.push_back(0);
  emitted_.push_back(0);
  return program_.constant(Number(value), dtype);
}

void Lowering::select(NodeId id, Instruction& call) {
  const Node& node = program_.nodes[id];
  call.dtype = node.dtype;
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
  } else if (node.op == Op::bitcast || (node.op == Op::cast && from == node.dtype)) {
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
  const bool absorbs = source.is_step() && source.op != Op::cast &&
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

}  // namespace

Lowered lower(const Program& program, const Loop& loop, const Engine& engine) {
  Lowered lowered;
  Lowering lowering(program, loop, engine, lowered);
  if (engine.generates) lowering.emit_generated();
  lowering.emit_outputs();
  return lowered;
}

Lowered LoweringCache::lower(const Program& program, const Loop& loop, const Engine& engine) {
  decltype(Entry::key) key;
  key.push_back(reinterpret_cast<uintptr_t>(&engine.kernels) + engine.generates);
  key.push_back(loop.rank);
  for (int i = 0; i < loop.operand_count; ++i) key.push_back(loop.varying_dims(i));
  auto found = std::find_if(entries_.begin(), entries_.end(), [&](const Entry& entry) {
    return std::equal(key.begin(), key.end(), entry.key.begin(), entry.key.end());
  });
  if (found == entries_.end()) {
    entries_.push_front({key, cpu::lower(program, loop, engine)});
    found = entries_.begin();
  }
  return found->lowered;
}

}  // namespace elemwise::cpu
