#include "torch/coded.h"

namespace elemwise {
namespace {

constexpr DType kFloat32 = DType::kFloat32;

NodeId build_cast(const Call& call, Builder& builder) {
  const Operand& x = call.operands[0];
  const DType from = x.dtype, to = *call.dtype;
  builder.rule = x.is_by_value() ? StrideRule::kBesideScalar : StrideRule::kCopy;
  NodeId id = builder.node(x, is_coded(from) ? from : kFloat32);
  const auto apply = [&](Op op) { id = builder.program.step(op, kFloat32, kFloat32, {id}); };
  if (from != to) {
    ELEMWISE_CHECK_AS(NotImplementedError,
                      from != DType::kE2M1Pair && to != DType::kE2M1Pair && to != DType::kE8M0,
                      call, "a cast from ", name_of(from), " to ", name_of(to),
                      " is not supported; use quantize_blocks or dequantize_blocks");
    if (from == DType::kE8M0) apply(Op::decode_e8m0);
    if (from == DType::kE4M3) apply(Op::decode_e4m3);
    if (from == DType::kE5M2) apply(Op::decode_e5m2);
    if (is_coded(to)) apply(to == DType::kE4M3 ? Op::encode_e4m3 : Op::encode_e5m2);
  }
  return builder.program.step(Op::cast, compute_type(to), to, {id});
}

}  // namespace

NodeId build_coded(const Call& call, Builder& builder) {
  const Signature& signature = call.signature;
  if (signature.op == Op::cast && !signature.is_quantized()) return build_cast(call, builder);
  const Operand* const given = call.operands;
  const bool chooses = signature.op == Op::where && !signature.is_triangle() &&
                       given[0].dtype == DType::kBool && given[1].dtype == given[2].dtype;
  if (!chooses) {
    for (const Operand& operand : call) {
      ELEMWISE_CHECK_AS(NotImplementedError, !is_coded(operand.dtype), call, operand.name,
                        " has the dtype ", name_of(operand.dtype),
                        ", which is not supported in arithmetic; cast it first");
    }
    ELEMWISE_CHECK_AS(NotImplementedError, false, call, "the result has the dtype ",
                      name_of(*call.dtype), ", which is not supported; use quantize_blocks");
  }
  NodeId args[3];
  for (int i = 0; i < 3; ++i) args[i] = builder.node(given[i], given[i].dtype);
  return builder.program.step(Op::where, given[1].dtype, given[1].dtype,
                              {args[0], args[1], args[2]});
}

}  // namespace elemwise
