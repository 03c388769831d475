// Shows Python a fused program's statements and dtypes, and a composite's steps, so that it needs
// no parser, promotion rules or formulas of its own.
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>

#include "passes/composites.h"
#include "python/bindings.h"
#include "torch/compose.h"
#include "torch/fused.h"

namespace elemwise {
namespace {

py::str name_of_value(const Script& script, int value) {
  const bool is_input = value < script.input_count;
  return c10::str(is_input ? "x" : "t", is_input ? value : value - script.input_count);
}

py::object describe(const Script& script, const Script::Argument& argument) {
  using Kind = Script::Argument::Kind;
  if (argument.kind == Kind::kAbsent) return py::none();
  if (argument.kind == Kind::kValue) return name_of_value(script, argument.value);
  if (argument.dtype == DType::kFloat64) return py::float_(argument.number.to_double());
  if (argument.dtype == DType::kBool) return py::bool_(argument.number.to_int64() != 0);
  return py::int_(py::str(argument.number.to_string()));
}

py::tuple describe(const Script& script, const Script::Statement& statement) {
  py::list operands;
  for (const Script::Argument& argument : statement.operands)
    operands.append(describe(script, argument));
  py::dict options;
  const Options& given = statement.options;
  for (const Parameter& parameter : statement.signature->parameters) {
    if (parameter.is_dtype() && given.dtype) {
      options[parameter.name] = to_python(to_torch(*given.dtype));
    } else if (parameter.integer != nullptr && given.*parameter.integer) {
      options[parameter.name] = *(given.*parameter.integer);
    } else if (parameter.kind == Parameter::Kind::kRounding) {
      options[parameter.name] = given.rounding;
    }
  }
  return py::make_tuple(statement.signature->name, py::tuple(operands), options);
}

// (input count, [(op, operands, options)], outputs, a mask of inputs for each value, version)
py::tuple parse(std::string_view text) {
  const std::shared_ptr<const ParsedText> found = parsed(text);
  const Script* const script = &found->script;
  py::list statements, outputs;
  for (const Script::Statement& statement : script->statements)
    statements.append(describe(*script, statement));
  for (int output : script->outputs) outputs.append(name_of_value(*script, output));
  return py::make_tuple(script->input_count, statements, outputs, found->sources, script->version);
}

// Each input is a number, or (dtype, has dimensions, is a number). Gives (compute type, dtype) for
// the inputs and then the statements, or raises as a call would.
py::list infer_types(std::string_view text, const py::sequence& inputs) {
  FusedCall fused(text, inputs.size());
  for (const py::handle input : inputs) {
    std::optional<Operand> operand = number_operand(fused.next_name(), input.ptr());
    if (!operand) {
      const auto [dtype, has_dims, is_number] =
          input.cast<std::tuple<at::ScalarType, bool, bool>>();
      const DType checked = fused.call.checked_dtype(dtype, fused.next_name());
      operand = {fused.next_name(), nullptr, {}, checked, is_number, has_dims, 0};
    }
    fused.inputs.push_back(*operand);
  }
  const Composition values(fused.script(), fused.inputs);
  py::list types;
  for (size_t i = 0; i < inputs.size() + fused.script().statements.size(); ++i) {
    types.append(py::make_tuple(to_python(to_torch(values[i].type)),
                                to_python(to_torch(values[i].operand.dtype))));
  }
  return types;
}

// The steps of an op that is a composite for operands of `dtype`, or none. Values are numbered:
// first the operands, and then one for each entry, which is a number or (op, values).
py::list steps_of(std::string_view name, at::ScalarType dtype) {
  const auto found = std::find_if(std::begin(kOps), std::end(kOps),
                                  [&](const OpInfo& x) { return x.name == name; });
  const Op op = Op(found - kOps);
  const DType type = Call(fused_signature()).checked_dtype(dtype, "dtype");
  py::list entries;
  if (found == std::end(kOps) || reduces(op) || has_kernel(op, type)) return entries;
  Program program;
  NodeId args[3] = {};
  for (int i = 0; i < found->arity; ++i) args[i] = program.input(i, type);
  expand_composite(program, op, type, args);
  for (const Node& node : program.nodes) {
    if (node.kind == Node::Kind::kConstant) entries.append(node.number().to_double());
    if (!node.is_step()) continue;
    entries.append(
        py::make_tuple(info(node.op).name, std::vector(node.args, node.args + node.arity())));
  }
  return entries;
}

}  // namespace

void bind_scripts(py::module_& module) {
  module.def("parse", torch::wrap_pybind_function(parse));
  module.def("infer_types", torch::wrap_pybind_function(infer_types));
  module.def("steps_of", torch::wrap_pybind_function(steps_of));
  module.attr("max_inputs") = Script::kMaxInputs;
  module.attr("max_outputs") = Script::kMaxOutputs;
  module.attr("max_operands") = Script::kMaxOperands;
  module.attr("max_ops") = Script::kMaxStatements[0];
}

}  // namespace elemwise
