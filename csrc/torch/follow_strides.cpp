#include "torch/follow_strides.h"

#include "torch/backend.h"

namespace elemwise {
namespace {

using Kind = Signature::Kind;

bool all_stay_contiguous(const Script& script, c10::ArrayRef<Operand> inputs) {
  const auto is_contiguous = [](const Operand& x) {
    return !x.tensor || x.tensor->is_contiguous();
  };
  const auto turns = [](const Script::Statement& x) {
    return x.signature->kind == Kind::kChannelsLast;
  };
  return std::all_of(inputs.begin(), inputs.end(), is_contiguous) &&
         std::none_of(script.statements.begin(), script.statements.end(), turns);
}

at::DimVector strides_of(Kind kind, c10::IntArrayRef shape, const Inputs& operands) {
  if (kind == Kind::kContiguous) return contiguous_strides(shape);
  if (kind == Kind::kChannelsLast && shape.size() == 4) return channels_last_strides(shape);
  return result_strides(shape, operands, StrideRule::kTensorsOnly);
}

}  // namespace

void follow_strides(const Call& call, const Script& script, c10::ArrayRef<Operand> inputs,
                    Destination* destinations) {
  if (all_stay_contiguous(script, inputs)) return;
  // A meta tensor for each statement, and none for a value that travels by value.
  std::vector<at::TensorBase> values;
  for (const Operand& input : inputs)
    values.push_back(input.tensor ? *input.tensor : at::TensorBase());
  for (const Script::Statement& statement : script.statements) {
    const Kind kind = statement.signature->kind;
    Inputs operands;
    for (const Script::Argument& argument : statement.operands) {
      if (argument.kind != Script::Argument::Kind::kValue || !values[argument.value].defined())
        continue;
      operands.emplace_back("an operand", values[argument.value]);
      if (kind == Kind::kUpdate) break;
    }
    at::DimVector shape = broadcast_shape(call, operands);
    const bool is_reduced = reduces(statement.signature->op) && !shape.empty();
    if (is_reduced) shape.back() = 1;
    values.push_back(
        operands.empty()
            ? at::TensorBase()
            : allocate(shape, strides_of(is_reduced ? Kind::kContiguous : kind, shape, operands),
                       DType::kBool, c10::kMeta));
  }
  for (size_t i = 0; i < script.outputs.size(); ++i) {
    const int output = script.outputs[i];
    if (output >= script.input_count && values[output].defined())
      destinations[i].strides = values[output].strides();
  }
}

}  // namespace elemwise
