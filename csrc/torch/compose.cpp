#include "torch/compose.h"

#include "passes/extract.h"
#include "torch/backend.h"
#include "torch/run.h"

namespace elemwise {

Composition::Composition(const Script& script, c10::ArrayRef<Operand> inputs) {
  for (Operand input : inputs) {
    const int position = static_cast<int>(values_.size());
    if (!input.is_by_value()) input.node = program().input(position, input.dtype);
    values_.push_back({input, input.dtype, uint32_t{!input.is_by_value()} << position});
  }
  for (const Script::Statement& statement : script.statements) values_.push_back(apply(statement));
}

Composition::Value Composition::apply(const Script::Statement& statement) {
  using Kind = Script::Argument::Kind;
  Call call(*statement.signature);
  static_cast<Options&>(call) = statement.options;
  Value value{{"result", nullptr, {}}, {}, 0};
  Operand& result = value.operand;
  for (const Script::Argument& argument : statement.operands) {
    Operand& operand = call.operands[call.operand_count];
    const char* const name = call.signature.parameters[call.operand_count++].name;
    if (argument.kind == Kind::kNumber) {
      operand = Operand::number(name, argument.number, argument.dtype);
    } else if (argument.kind == Kind::kValue) {
      operand = values_[argument.value].operand;
      operand.name = name;
      result.has_dims |= operand.has_dims;
      value.inputs |= values_[argument.value].inputs;
    }
  }
  const NodeId id = build(call, builder_);
  Node& step = program().nodes[id];
  result.dtype = step.dtype;
  value.type = step.type;
  if (step.op != Op::cast) step.dtype = compute_type(step.dtype);

  if (value.inputs == 0) {
    result.value = evaluate(call, id);
  } else if (step.op == Op::cast) {
    // Steps convert what they load, so a copy or the widening of a half needs no step of its own.
    const DType from = program().nodes[step.args[0]].dtype;
    result.node = from == step.dtype || compute_type(from) == step.dtype ? step.args[0] : id;
  } else {
    result.node = id;
  }
  return value;
}

// The result goes on by value, as the 0-dim CPU tensor of the unfused call would.
Number Composition::evaluate(const Call& call, NodeId step) {
  const Node& node = program().nodes[step];
  uint64_t element = 0;
  if (node.op == Op::cast && program().nodes[node.args[0]].kind == Node::Kind::kConstant) {
    const Node& source = program().nodes[node.args[0]];
    element = Number::load(&source.element, source.dtype).to_element(node.dtype);
  } else {
    Loop loop;
    loop.operands[loop.operand_count++].data = reinterpret_cast<char*>(&element);
    loop.simplify();
    program().outputs = {step};
    run_checked(call, c10::kCPU, extract(program(), nullptr), loop);
    program().outputs = {};
  }
  return Number::load(&element, node.dtype);
}

NodeId Composition::output_step(int number) {
  const Operand& operand = values_[number].operand;
  const NodeId id = builder_.node(operand, operand.dtype);
  const Node& node = program().nodes[id];
  const auto& taken = program().outputs;
  const bool serves = node.kind == Node::Kind::kStep && node.dtype == operand.dtype &&
                      std::find(taken.begin(), taken.end(), id) == taken.end();
  return serves ? id : program().step(Op::cast, compute_type(operand.dtype), operand.dtype, {id});
}

}  // namespace elemwise
