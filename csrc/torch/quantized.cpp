#include "torch/quantized.h"

#include "torch/promotion.h"
#include "torch/quantization_checks.h"

namespace elemwise {
namespace {

constexpr DType kFloat32 = DType::kFloat32;

class QuantizedProgram {
 public:
  QuantizedProgram(const Call& call, Builder& builder)
      : program(builder.program), call_(call), builder_(builder) {}

  // Data operands come first, so that their layout decides the result's.
  NodeId data(const Operand& operand) {
    check_quantized_operand(call_, operand);
    return builder_.node(operand, operand.is_number ? stored_dtype(operand) : operand.dtype);
  }

  // `parameters` is a scale followed by its zero point.
  std::pair<NodeId, NodeId> parameters(const Operand* parameters, DType quantized) {
    check_scale(call_, parameters[0]);
    check_zero_point(call_, parameters[1], quantized);
    first_parameter_ = std::min(first_parameter_, builder_.inputs.size());
    const NodeId scale = builder_.node(parameters[0], kFloat32);
    return {scale, builder_.node(parameters[1], DType::kInt64)};
  }

  NodeId dequantize(NodeId q, std::pair<NodeId, NodeId> parameters, DType dtype) {
    const NodeId real =
        program.step(Op::dequantize, kFloat32, dtype == DType::kFloat64 ? kFloat32 : dtype,
                     {q, parameters.first, parameters.second});
    return dtype == DType::kFloat64 ? program.step(Op::cast, dtype, dtype, {real}) : real;
  }

  NodeId quantize(NodeId real, std::pair<NodeId, NodeId> parameters, DType dtype) {
    const NodeId q =
        program.step(Op::quantize, kFloat32, dtype, {real, parameters.first, parameters.second});
    program.nodes[q].range = checked_range(call_, dtype);
    return q;
  }

  void place_along_axis(int64_t axis) {
    Inputs& inputs = builder_.inputs;
    int64_t rank = 0;
    for (const Input& input : inputs) rank = std::max(rank, input.rank());
    ELEMWISE_CHECK_AS(IndexError, axis >= -rank && axis < rank, call_, "axis is ", axis,
                      ", which is out of range for a result of ", rank, " dimensions");
    for (size_t i = first_parameter_; i < inputs.size(); ++i) {
      if (inputs[i].rank() == 1) inputs[i].trailing = axis < 0 ? -1 - axis : rank - 1 - axis;
    }
  }

  Program& program;

 private:
  const Call& call_;
  Builder& builder_;
  size_t first_parameter_ = SIZE_MAX;
};

NodeId quantize(const Call& call, QuantizedProgram& builder) {
  const DType dtype = checked_quantized_dtype(call, call.dtype.value_or(DType::kInt8), "dtype");
  const NodeId x = builder.data(call.operands[0]);
  return builder.quantize(x, builder.parameters(call.operands + 1, dtype), dtype);
}

NodeId dequantize(const Call& call, QuantizedProgram& builder) {
  const DType dtype = call.dtype.value_or(kFloat32);
  ELEMWISE_CHECK(is_float(dtype), call, "dtype must be a float dtype, not ", name_of(dtype));
  const NodeId q = builder.data(call.operands[0]);
  const auto parameters = builder.parameters(call.operands + 1, stored_dtype(call.operands[0]));
  return builder.dequantize(q, parameters, dtype);
}

NodeId fake_quantize(const Call& call, QuantizedProgram& builder) {
  const Operand& operand = call.operands[0];
  ELEMWISE_CHECK(is_float(operand.dtype), call, "x must have a float dtype, not ",
                 name_of(operand.dtype));
  const DType quantized =
      checked_quantized_dtype(call, call.dtype.value_or(DType::kInt8), "quant_dtype");
  const NodeId x = builder.data(operand);
  const auto parameters = builder.parameters(call.operands + 1, quantized);
  const DType dtype = operand.is_number ? default_float_dtype(call) : operand.dtype;
  return builder.dequantize(builder.quantize(x, parameters, quantized), parameters, dtype);
}

NodeId quantized_op(const Call& call, QuantizedProgram& builder) {
  const Op op = call.signature.op;
  const int arity = info(op).arity;
  NodeId args[2] = {};
  std::optional<DType> dtype = call.dtype;
  for (int i = 0; i < arity; ++i) {
    const Operand& operand = call.operands[3 * i];
    args[i] = builder.data(operand);
    if (!dtype && is_integer(operand.dtype) && !operand.is_number) dtype = operand.dtype;
  }
  ELEMWISE_CHECK(dtype.has_value(), call,
                 "out_dtype is required where no operand is an integer tensor");
  checked_quantized_dtype(call, *dtype, "out_dtype");
  for (int i = 0; i < arity; ++i) {
    const auto parameters =
        builder.parameters(call.operands + 3 * i + 1, stored_dtype(call.operands[3 * i]));
    args[i] = builder.dequantize(args[i], parameters, kFloat32);
  }
  const NodeId real =
      op == Op::cast ? args[0] : builder.program.step(op, kFloat32, kFloat32, {args[0], args[1]});
  return builder.quantize(real, builder.parameters(call.operands + 3 * arity, *dtype), *dtype);
}

}  // namespace

NodeId build_quantized(const Call& call, Builder& builder) {
  using Kind = Signature::Kind;
  const Kind kind = call.signature.kind;
  const auto stages = kind == Kind::kQuantize       ? quantize
                      : kind == Kind::kDequantize   ? dequantize
                      : kind == Kind::kFakeQuantize ? fake_quantize
                                                    : quantized_op;
  QuantizedProgram program(call, builder);
  const NodeId result = stages(call, program);
  if (call.axis) program.place_along_axis(*call.axis);
  return result;
}

}  // namespace elemwise
