#include "torch/compose.h"

#include "passes/extract.h"
#include "torch/backend.h"
#include "torch/run.h"

namespace elemwise {
namespace {

// Makes a statement's call that of the public op which computes it. For one that computes nothing,
// it gives the operand whose values are the result.
const Operand* reduce_to_public_op(Call& call) {
  using Kind = Signature::Kind;
  const Kind kind = call.signature.kind;
  Operand* const operands = call.operands;
  if (kind < Kind::kAddMul || kind == Kind::kBitcast) return nullptr;
  if (kind == Kind::kAddMul) {
    std::rotate(operands, operands + 1, operands + 3);
    return nullptr;
  }
  for (const Operand& operand : c10::ArrayRef(operands, kind == Kind::kUpdate ? 2 : 1))
    ELEMWISE_CHECK_AS(TypeError, !operand.is_number, call, operand.name, " must not be a number");
  if (kind >= Kind::kWithSlopes || (kind == Kind::kRounded && !is_half(operands[0].dtype)))
    return operands;
  call.dtype = operands[0].dtype;
  operands[0] = operands[call.operand_count - 1];
  call.operand_count = 1;
  return nullptr;
}

}  // namespace

Composition::Composition(const Script& script, c10::ArrayRef<Operand> inputs) {
  builder.is_script = true;
  for (Operand input : inputs) {
    if (input.tensor != nullptr) {
      input.node = builder.node(input, input.dtype);
    } else if (!input.is_by_value()) {  // only its dtype is known, and the program will never run
      input.node = builder.program.input(0, input.dtype);
    }
    values_.push_back({input, input.dtype});
  }
  for (const Script::Statement& statement : script.statements) values_.push_back(apply(statement));
}

Composition::Value Composition::apply(const Script::Statement& statement) {
  using Kind = Script::Argument::Kind;
  Call call(*statement.signature);
  static_cast<Options&>(call) = statement.options;
  Value value{{"result", nullptr, {}}, {}};
  Operand& result = value.operand;
  for (const Script::Argument& argument : statement.operands) {
    Operand& operand = call.operands[call.operand_count] = {};
    const char* const name = call.signature.parameters[call.operand_count++].name;
    if (argument.kind == Kind::kNumber) {
      operand = Operand::number(name, argument.number, argument.dtype);
    } else if (argument.kind == Kind::kValue) {
      operand = values_[argument.value].operand;
      operand.name = name;
      result.has_dims |= operand.has_dims;
    }
  }
  if (const Operand* same = reduce_to_public_op(call)) return {*same, compute_type(same->dtype)};
  const NodeId id = build(call, builder);
  Node& step = builder.program.nodes[id];
  result.dtype = step.dtype;
  value.type = step.type;
  if (step.op != Op::cast) step.dtype = compute_type(step.dtype);

  if (step.is_reduction()) {
    step.span = call.span.value_or(0);
    result.node = id;
    result.has_dims = true;
  } else if (std::all_of(call.begin(), call.end(), std::mem_fn(&Operand::is_by_value))) {
    result.value = evaluate(call, id);
  } else if (step.op == Op::cast) {
    // Steps convert what they load, so a copy or the widening of a half needs no step of its own.
    const DType from = builder.program.nodes[step.args[0]].dtype;
    result.node = from == step.dtype || compute_type(from) == step.dtype ? step.args[0] : id;
  } else {
    result.node = id;
  }
  return value;
}

// The result goes on by value, as the 0-dim CPU tensor of the unfused call would.
Number Composition::evaluate(const Call& call, NodeId step) const {
  const Node &node = builder.program.nodes[step], &source = builder.program.nodes[node.args[0]];
  uint64_t element = 0;
  if (node.op == Op::cast && source.kind == Node::Kind::kConstant) {
    element = source.number().to_element(node.dtype);
  } else {
    Loop loop;
    loop.operands[loop.operand_count++].data = reinterpret_cast<char*>(&element);
    loop.simplify();
    SmallVector<NodeId> outputs;
    outputs.push_back(step);
    run_checked(call, c10::kCPU, extract(builder.program, outputs), loop);
  }
  return Number::load(&element, node.dtype);
}

void Composition::add_output(int number) {
  const Operand& operand = values_[number].operand;
  Program& program = builder.program;
  const NodeId id = builder.node(operand, operand.dtype);
  const bool serves = program.nodes[id].is_step() && program.nodes[id].dtype == operand.dtype &&
                      std::count(program.outputs.begin(), program.outputs.end(), id) == 0;
  program.outputs.push_back(
      serves ? id : program.step(Op::cast, compute_type(operand.dtype), operand.dtype, {id}));
}

}  // namespace elemwise
