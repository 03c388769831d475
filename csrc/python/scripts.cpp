// Passes a fused program's statements between Python and C++. Python is also shown their dtypes and
// a composite's steps, so that it needs no parser, promotion rules or formulas of its own.
#include <pybind11/stl.h>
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
  if (argument.kind == Kind::kSize) return py::str(c10::str("s", argument.value));
  if (argument.dtype == DType::kFloat64) return py::float_(argument.number.to_double());
  if (argument.dtype == DType::kBool) return py::bool_(argument.number.to_int64() != 0);
  return py::int_(py::str(argument.number.to_string()));
}

py::tuple describe(const Script& script, const Script::Statement& statement) {
  py::list operands;
  for (const auto* arguments : {&statement.operands, &statement.sizes}) {
    for (const Script::Argument& argument : *arguments) operands.append(describe(script, argument));
  }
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

// Gives (input count, sizes, statements, outputs, version). A statement is (op, operands, options).
py::tuple parse(std::string_view text) {
  const std::shared_ptr<const ParsedText> found = parsed(text);
  const Script& script = found->script;
  py::list sizes, statements, outputs;
  for (const auto& [op, a, b] : script.sizes)
    sizes.append(py::make_tuple(kSizeOpNames[int(op)],
                                py::make_tuple(describe(script, a), describe(script, b)),
                                py::dict()));
  for (const Script::Statement& statement : script.statements)
    statements.append(describe(script, statement));
  for (int output : script.outputs) outputs.append(name_of_value(script, output));
  return py::make_tuple(script.input_count, sizes, statements, outputs, script.version);
}

int value_named(const Script& script, py::handle name) {
  const auto word = name.cast<std::string>();
  return std::stoi(word.substr(1)) + (word[0] == 'x' ? 0 : script.input_count);
}

Script::Argument argument_of(const Script& script, py::handle atom) {
  using Kind = Script::Argument::Kind;
  if (atom.is_none()) return {};
  if (py::isinstance<py::str>(atom)) return {Kind::kValue, value_named(script, atom), {}, {}};
  if (const std::optional<Operand> number = number_operand("", atom.ptr()))
    return {Kind::kNumber, 0, number->value, number->dtype};
  if (py::isinstance<py::float_>(atom))
    return {Kind::kNumber, 0, Number(atom.cast<double>()), DType::kFloat64};
  return {Kind::kNumber, 0, Number(atom.cast<uint64_t>()), DType::kInt64};
}

const Signature& signature_named(std::string_view name) {
  for (const std::vector<Signature>* table :
       {&signatures(), &statement_signatures(), &move_signatures()}) {
    for (const Signature& signature : *table) {
      if (signature.name == name) return signature;
    }
  }
  TORCH_CHECK_VALUE(false, "elemwise.fused: ", name, " is no op that can be fused");
}

// Takes what `parse` gives for a program with no other move than a bitcast.
Script script_of(int input_count, const py::sequence& statements, const py::sequence& outputs) {
  Script script;
  script.version = Script::kLatestVersion;
  script.input_count = input_count;
  for (const py::handle row : statements) {
    const auto [op, operands, options] = row.cast<std::tuple<std::string, py::tuple, py::dict>>();
    Script::Statement& statement =
        script.statements.emplace_back(Script::Statement{&signature_named(op), {}, {}});
    const Call call(*statement.signature);
    for (const py::handle atom : operands) statement.operands.push_back(argument_of(script, atom));
    for (const Parameter& parameter : statement.signature->parameters) {
      if (!options.contains(parameter.name) || options[parameter.name].is_none()) continue;
      const py::object value = options[parameter.name];
      if (parameter.is_dtype()) {
        statement.options.dtype = call.checked_dtype(value.cast<at::ScalarType>(), "the result");
      } else if (parameter.integer != nullptr) {
        statement.options.*parameter.integer = value.cast<int64_t>();
      } else if (const auto rounding = value.cast<std::string>(); rounding != "half_even") {
        ELEMWISE_CHECK_AS(ValueError, rounding == "half_away", call,
                          "rounding must be 'half_even' or 'half_away', not '", rounding, "'");
        statement.options.rounding = "half_away";
      }
    }
    script.reduction_count += reduces(statement.signature->op);
  }
  for (const py::handle name : outputs) script.outputs.push_back(value_named(script, name));
  return script;
}

// Each input is a number, or (dtype, has dimensions, is a number). Gives (compute type, dtype) for
// the inputs and then the statements, or raises as a call would.
py::list infer_types(const Script& script, const py::sequence& inputs) {
  const Call call(fused_signature());
  ELEMWISE_CHECK(inputs.size() == size_t(script.input_count), call, "the program takes ",
                 script.input_count, " inputs, but got ", inputs.size());
  std::vector<Operand> operands;
  for (const py::handle input : inputs) {
    const char* const name = input_name(operands.size());
    std::optional<Operand> operand = number_operand(name, input.ptr());
    if (!operand) {
      const auto [dtype, has_dims, is_number] =
          input.cast<std::tuple<at::ScalarType, bool, bool>>();
      operand = {name, nullptr, {}, call.checked_dtype(dtype, name), is_number, has_dims, 0};
    }
    operands.push_back(*operand);
  }
  const Composition values(script, operands);
  py::list types;
  for (size_t i = 0; i < inputs.size() + script.statements.size(); ++i) {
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
  py::class_<Script, std::shared_ptr<Script>>(module, "Script");
  module.def("script_of", torch::wrap_pybind_function(script_of));
  module.def("parse", torch::wrap_pybind_function(parse));
  module.def("infer_types", torch::wrap_pybind_function(infer_types));
  module.def("steps_of", torch::wrap_pybind_function(steps_of));
  module.attr("max_inputs") = Script::kMaxInputs;
  module.attr("max_outputs") = Script::kMaxOutputs;
  module.attr("max_operands") = Script::kMaxOperands;
  module.attr("max_ops") = Script::kMaxStatements[0];
}

}  // namespace elemwise
